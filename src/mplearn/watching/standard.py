"""The watches of an ordinary run."""

from mplearn.tracing.passes import PassWatch
from mplearn.tracing.unlike_watch import UnlikeWatch
from mplearn.tracing.watches import Watch
from mplearn.watching.files.watch import FileWatch
from mplearn.watching.hash_order.watch import HashOrderWatch
from mplearn.watching.steps.watch import StepWatch


def standard_watches(in_processes: bool = True) -> list[Watch]:
    watches: list[Watch] = [FileWatch(in_processes), HashOrderWatch(), StepWatch()]
    watches += [UnlikeWatch(), PassWatch()]
    return watches
