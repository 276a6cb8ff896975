from .checks import check as check
from .hints import hint as hint
