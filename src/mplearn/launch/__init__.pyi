from .result import Run as Run
from .running import run as run
from .running import run_script as run_script
from .scripts import device as device
from .scripts import print0 as print0
from .scripts import process_group as process_group
from .torchrun_launcher import torchrun as torchrun
