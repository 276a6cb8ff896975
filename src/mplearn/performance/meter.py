"""Count a rank's FLOPs and memory, and note their order among its communication calls."""

import contextlib
from collections.abc import Iterator
from typing import Any, Self

import torch
from torch import Tensor, UntypedStorage

from mplearn.performance.attention import fused_attention
from mplearn.performance.memory import Ledger, SavedTensor
from mplearn.performance.usage import Kernel, Started, Step, Switched, Usage, Waited
from mplearn.performance.work import work_of
from mplearn.torch_internals.observing import Observer, current_observer, storages_of, tensors_in
from mplearn.torch_internals.operators import in_backward
from mplearn.tracing.events import Event


class Meter(Observer):
    """Entered on the rank's thread, around its whole program."""

    def __init__(self) -> None:
        super().__init__()
        self.counting = True
        self._steps: list[Step] = []
        self._ledger = Ledger(self._steps.append)
        self._saving = torch.autograd.graph.saved_tensors_hooks(self._save, SavedTensor.unpack)
        self.restart()

    def __enter__(self) -> Self:
        self._saving.__enter__()
        return super().__enter__()

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        self._saving.__exit__(*exception)
        self._ledger.close()

    def started(self, event: Event) -> None:
        """The rank has issued this call."""
        self.log(Started(event.index))

    def waited(self, event: Event) -> None:
        """The rank's wait for this call is over. A blocking call has one too."""
        self.log(Waited(event.index))

    def restart(self) -> None:
        self._ledger.settle()
        switches = [step for step in self._steps if isinstance(step, Switched)]
        self._steps[:] = [self._ledger.level, *switches[-1:]]

    def usage(self) -> Usage:
        self._ledger.settle()
        return Usage._of(tuple(self._steps))

    def ran(self, operator: str, args: tuple[Any, ...], kwargs: dict[str, Any], out: Any) -> None:
        for tensor in tensors_in(out):
            for storage in storages_of(tensor):
                self._ledger.note(storage, self.counting)
        namespace, _, name = operator.partition("::")
        if "c10d" not in namespace:  # the clock has its own cost for communication
            self._count(name, *work_of(name, args, kwargs, out))

    def resized(self, storage: UntypedStorage) -> None:
        self._ledger.note(storage, self.counting)

    def attention(self, *args: Any, **kwargs: Any) -> Tensor:
        return fused_attention(self._count, lambda: True, True, *args, **kwargs)

    def _save(self, tensor: Tensor) -> SavedTensor:
        return self._ledger.save(tensor)

    def _count(self, name: str, flops: int, moved_bytes: int) -> None:
        if self.counting and (flops or moved_bytes):
            phase = "backward" if in_backward() else "forward"
            self.log(Kernel(name, phase, flops, moved_bytes))

    def log(self, step: Step) -> None:
        self._ledger.settle()
        self._steps.append(step)


def current_meter() -> Meter | None:
    observer = current_observer()
    return observer if isinstance(observer, Meter) else None


def restart_measuring() -> None:
    """On a rank: leave what it has done so far out of `Run.usage` and the timeline.

    Memory that is still in use goes on counting. Without `measure=True` this does nothing.
    """
    if meter := current_meter():
        meter.restart()


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Leave out the block's work, and for good the memory that it allocates."""
    meter = current_meter()
    if meter is None:
        yield
        return
    before, meter.counting = meter.counting, False
    try:
        yield
    finally:
        meter.counting = before
