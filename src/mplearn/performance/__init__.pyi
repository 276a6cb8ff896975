from .hardware import Hardware as Hardware
from .hardware import Link as Link
from .meter import restart_measuring as restart_measuring
from .timeline import Timeline as Timeline
from .usage import Usage as Usage
