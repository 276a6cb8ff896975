"""Record what goes into and out of every submodule, in forward and in backward."""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from mplearn.checking.running.memory import local
from mplearn.torch_internals.operators import in_backward


@dataclass(eq=False)
class Value:
    """A tensor at the edge of a submodule."""

    forward: Tensor
    backward: Tensor | None = None  # its gradient
    # The nearest recorded values that it is computed from. None where autograd does not know.
    sources: list[int] | None = None


@dataclass(eq=False)
class ModuleCall:
    module: str
    kind: str  # the name of its class
    number: int  # from 0, among the calls of this module
    inputs: list[int]  # places in `Recording.values`
    outputs: list[int] = field(default_factory=list)


@dataclass
class Recording:
    values: list[Value] = field(default_factory=list)
    calls: list[ModuleCall] = field(
        default_factory=list
    )  # as they end, so a child before its parent
    batch: Tensor | None = None  # the first tensor that the whole module was given


@contextlib.contextmanager
def probing(module: nn.Module) -> Iterator[Recording]:
    probe = _Probe()
    with contextlib.ExitStack() as hooks:
        for name, part in module.named_modules():
            enter = partial(probe.enter, name) if name else probe.note_batch
            hooks.enter_context(part.register_forward_pre_hook(enter, with_kwargs=True))
            if name:
                hooks.enter_context(part.register_forward_hook(partial(probe.leave, name)))
        yield probe.recording


class _Probe:
    def __init__(self) -> None:
        self.recording = Recording()
        self._open: defaultdict[str, list[ModuleCall]] = defaultdict(list)
        self._counts: Counter[str] = Counter()
        self._by_edge: dict[tuple[Any, int], int] = {}  # a value's place, by its autograd edge

    def note_batch(self, _module: nn.Module, args: Any, kwargs: Any) -> None:
        first = next(tensors_in((args, kwargs)), None)
        if self.recording.batch is None and first is not None:
            self.recording.batch = _copy(first)

    def enter(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if in_backward():  # a recomputed forward is left out
            return None
        # A view has a gradient of its own: what comes back through this call, and no other.
        given = (*args, *kwargs.values())
        views = {id(x): x.view_as(x) for x in given if _is_float(x) and x.grad_fn is not None}
        args = tuple(views.get(id(x), x) for x in args)
        kwargs = {key: views.get(id(x), x) for key, x in kwargs.items()}
        call = ModuleCall(
            name, type(module).__name__, self._counts[name], self._keep((args, kwargs))
        )
        self._counts[name] += 1
        self._open[name].append(call)
        return args, kwargs

    def leave(self, name: str, _module: nn.Module, _args: Any, output: Any) -> None:
        if not in_backward():
            call = self._open[name].pop()
            call.outputs = self._keep(output)
            self.recording.calls.append(call)

    def _keep(self, nest: Any) -> list[int]:
        values, first = self.recording.values, len(self.recording.values)
        for tensor in filter(_is_float, tensors_in(nest)):
            value = Value(_copy(tensor))
            if tensor.grad_fn is not None:
                edge = tensor.grad_fn, tensor.output_nr
                value.sources = self._sources(edge)
                self._by_edge[edge] = len(values)
                tensor.register_hook(partial(_keep_gradient, value))
            values.append(value)
        return list(range(first, len(values)))

    def _sources(self, start: tuple[Any, int]) -> list[int]:
        pending, visited, found = [start], {start}, []
        while pending:
            if (edge := pending.pop()) in self._by_edge:
                found.append(self._by_edge[edge])
            elif edge[0] is not None:
                pending += (new := set(edge[0].next_functions) - visited)
                visited |= new
        return found


def tensors_in(nest: Any) -> Iterator[Tensor]:
    if isinstance(nest, Tensor):
        yield nest
    elif isinstance(nest, tuple | list | dict):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from tensors_in(item)


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and not (x.is_sparse or x.is_nested)


def _copy(tensor: Tensor) -> Tensor:
    return (local(tensor) if isinstance(tensor, DTensor) else tensor.detach()).clone()


def _keep_gradient(value: Value, gradient: Tensor | None) -> None:
    if gradient is not None and value.backward is None:  # a split backward may come by twice
        value.backward = _copy(gradient)
