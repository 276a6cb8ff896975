from .setup import MAX_RANKS as MAX_RANKS
from .setup import RunSetup as RunSetup
from .simulation import is_simulated as is_simulated
from .simulation import simulate as simulate
