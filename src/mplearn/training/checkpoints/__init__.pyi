from .exporting import export as export
from .folders import claim as claim
from .folders import latest as latest
from .manifest import Checkpoint as Checkpoint
from .saving import load as load
from .saving import save as save
