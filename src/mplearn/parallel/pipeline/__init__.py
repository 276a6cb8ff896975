"""Pipeline parallelism. A schedule is data, and one executor runs any that is valid."""

from ..exports import lazy_exports

__getattr__, __all__ = lazy_exports(
    __name__,
    {
        "balance": "partition",
        "builders": "build_schedule",
        "executor": "Pipeline",
        "problems": "Problem",
        "schedule": "Schedule Step",
        "stage": "StageOutput",
        "timing": "Timing find_problems time_schedule",
    },
)
