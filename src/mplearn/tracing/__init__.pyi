from .events import Event as Event
from .events import Trace as Trace
from .hazards import Hazard as Hazard
from .locations import Location as Location
