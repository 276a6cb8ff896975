from .editor import ScheduleEditor as ScheduleEditor
from .notebook import expect as expect
from .notebook import show_source as show_source
from .schedules import draw_schedule as draw_schedule
from .timeline import draw_memory_over_time as draw_memory_over_time
from .timeline import draw_timeline as draw_timeline
from .traffic import draw_traffic as draw_traffic
from .widgets import explore as explore
