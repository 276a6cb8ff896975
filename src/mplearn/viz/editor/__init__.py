"""A widget in which to rearrange a pipeline schedule, and then train with it."""

from mplearn.viz.editor.widget import ScheduleEditor

__all__ = ["ScheduleEditor"]
