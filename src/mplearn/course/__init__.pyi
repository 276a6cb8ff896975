from .checks import check as check
from .checks import hint as hint
