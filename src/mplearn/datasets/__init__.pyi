from .images import Images as Images
from .images import load_digits as load_digits
from .images import read_images as read_images
