"""The grader of `reshard_checkpoint`. Every stored value is unique, so it says where it came from."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from mplearn.checking import Case, Finding
from mplearn.checking.comparing import Setting
from mplearn.checking.report import UNKNOWN, Explanation, InterfaceError
from mplearn.course.advice import Advice, Fix, raised
from mplearn.course.exercise import ELEMENT
from mplearn.course.exercises.all_together.meshes import Grid
from mplearn.launch import device
from mplearn.parallel import shard_sizes

_PARAMETERS = "parameters"
_LAYERS, _WIDTH, _HIDDEN = 5, 7, 11
# Each parameter's whole shape, and the dimension that the tensor group splits.
_KINDS = {
    "up.weight": ((_HIDDEN, _WIDTH), 0),
    "up.bias": ((_HIDDEN,), 0),
    "down.weight": ((_WIDTH, _HIDDEN), 1),
    "down.bias": ((_WIDTH,), None),
}
# The new mesh; then the tensor ranks that saved, and the replicas that each wrote some rows.
_CASES = (
    (Grid(pp=1, dp=1, tp=3), 2, 1),
    (Grid(pp=3, dp=1, tp=1), 4, 1),
    (Grid(pp=2, dp=1, tp=2), 3, 2),
    (Grid(tp=3, dp=2, pp=2), 1, 4),
)


class StoredBox:
    """A stored part of a tensor. Indexing it reads that much, as from a file."""

    def __init__(self, whole: Tensor, spans: Sequence[range]) -> None:
        self.offsets, self.sizes = tuple(s.start for s in spans), tuple(map(len, spans))
        self._values, self.read_bytes = whole[tuple(slice(s.start, s.stop) for s in spans)], 0

    def __repr__(self) -> str:
        return f"Box(offsets={self.offsets}, sizes={self.sizes})"

    def __getitem__(self, index: Any) -> Tensor:
        values = self._values[index].clone()
        self.read_bytes += values.nbytes
        return values


class SavedModel(NamedTuple):
    layers: int
    shapes: dict[str, tuple[int, ...]]
    boxes: dict[str, list[StoredBox]]


class _LoadedParameters(NamedTuple):
    parameters: dict[str, Tensor]
    read_bytes: int


def checkpoint_cases(answer: Any, setting: Setting) -> Iterator[Case]:
    generator = torch.Generator().manual_seed(setting.seed)
    wholes = {
        f"{layer}.{kind}": torch.randn(shape, generator=generator, dtype=torch.float64)
        for layer in range(_LAYERS)
        for kind, (shape, _) in _KINDS.items()
    }
    for grid, tensor_ranks, replicas in _CASES:
        load = partial(_load, answer, grid, partial(_save, wholes, tensor_ranks, replicas))
        yield grid.case(load, _CheckpointJudge(grid, wholes), _PARAMETERS, setting)


def misplaced_overlap(case: Case, lead: Finding) -> Iterator[Advice]:
    if raised(lead, "must match", "broadcast"):
        yield Fix(
            "An overlap has one size and three addresses: in the whole tensor, in the box and in the "
            "parameter. Subtract the box's offsets to read it, and the shard's to write it. Skip a box "
            "that misses the shard in any dimension, since a negative index counts from the end."
        )


def _cut(span: range, parts: int) -> list[range]:
    ends = itertools.accumulate(shard_sizes(len(span), parts), initial=span.start)
    return [range(*pair) for pair in itertools.pairwise(ends)]


def _shard(kind: str, rank: int, ranks: int) -> list[range]:
    shape, split = _KINDS[kind]
    return [_cut(range(n), ranks)[rank] if d == split else range(n) for d, n in enumerate(shape)]


def _save(wholes: dict[str, Tensor], tensor_ranks: int, replicas: int) -> SavedModel:
    boxes = {}
    for key, whole in wholes.items():
        kind = key.partition(".")[2]
        shards = dict.fromkeys(tuple(_shard(kind, r, tensor_ranks)) for r in range(tensor_ranks))
        parts = [(rows, *rest) for first, *rest in shards for rows in _cut(first, replicas)]
        boxes[key] = [
            StoredBox(whole, spans) for spans in parts[1:] + parts[:1]
        ]  # in no useful order
    return SavedModel(_LAYERS, {key: tuple(whole.shape) for key, whole in wholes.items()}, boxes)


def _load(answer: Any, grid: Grid, save: Callable[[], SavedModel]) -> _LoadedParameters:
    mesh, saved, at = grid.mesh(), save(), grid.coordinates[dist.get_rank()]
    hidden = shard_sizes(_HIDDEN, grid.sizes["tp"])[at["tp"]]
    linear = partial(nn.Linear, device=device(), dtype=torch.float64)
    stage = nn.ModuleList(
        nn.ModuleDict({"up": linear(_WIDTH, hidden), "down": linear(hidden, _WIDTH)})
        for _ in range(shard_sizes(_LAYERS, grid.sizes["pp"])[at["pp"]])
    )
    shapes = {name: nn.init.constant_(p, math.nan).shape for name, p in stage.named_parameters()}
    with torch.no_grad():
        answer(stage, saved, mesh)
    parameters = {name: p.detach().cpu() for name, p in stage.named_parameters()}
    if {name: p.shape for name, p in parameters.items()} != shapes:
        said = "The parameters must keep their names and shapes. Copy into them."
        raise InterfaceError(said, cause="parameters_replaced")
    boxes = itertools.chain(*saved.boxes.values())
    return _LoadedParameters(parameters, sum(box.read_bytes for box in boxes))


@dataclass
class _CheckpointJudge:
    grid: Grid
    wholes: dict[str, Tensor]

    def __call__(self, loaded: Sequence[_LoadedParameters]) -> Finding | None:
        for rank, each in enumerate(loaded):
            for name, values in each.parameters.items():
                if problem := self._problem(rank, name, values):
                    return problem.at(_PARAMETERS, (rank,), f"on rank {rank}, `{name}` ")
        for rank, each in enumerate(loaded):
            own = sum(p.numel() for p in each.parameters.values()) * ELEMENT
            if each.read_bytes > own:
                evidence = f"rank {rank} reads {each.read_bytes:,} B (budget {own:,} B)."
                advice = (
                    "The values are right, but a whole tensor, or even a whole box, may not fit. "
                    "Find the overlap from `offsets` and `sizes`, and index the box with just that."
                )
                cause = "reads_more_than_its_shard"
                return Finding(
                    "too_much_memory", "bytes read", (rank,), evidence, advice, cause=cause
                )
        return None

    def _problem(self, rank: int, name: str, values: Tensor) -> Explanation | None:
        at, sizes = self.grid.coordinates[rank], self.grid.sizes
        number, _, kind = name.partition(".")
        layer = _cut(range(_LAYERS), sizes["pp"])[at["pp"]][int(number)]
        whole, spans = self.wholes[f"{layer}.{kind}"], _shard(kind, at["tp"], sizes["tp"])
        if values.equal(whole[tuple(slice(s.start, s.stop) for s in spans)]):
            return None
        if unfilled := int(values.isnan().sum()):
            advice = (
                "Copy into the parameter in place, from every box that overlaps its shard. A shard "
                "may need several, and they are listed in no order."
            )
            said = f"has {unfilled} of {values.numel()} values not loaded."
            return Explanation("shard_partly_loaded", said, advice)
        for other in range(_LAYERS):
            if other != layer and torch.isin(values, self.wholes[f"{other}.{kind}"]).all():
                cause = "assumes_equal_shards"
                advice = (
                    f"The stages have {shard_sizes(_LAYERS, sizes['pp'])} layers. This one starts "
                    'after those of all the stages before it along "pp", which need not be equal.'
                )
                if other == int(number):
                    cause = "layers_numbered_per_stage"
                    advice = (
                        "Its keys are numbered within the stage, so it loads the first stage's "
                        "layers. The checkpoint's keys count through the whole model: add the "
                        "number of this stage's first layer."
                    )
                said = f"holds layer {other}, and should hold layer {layer}."
                return Explanation(cause, said, advice, "wrong_slice")
        if (dim := _KINDS[kind][1]) is not None:
            due, lines = spans[dim], ("rows", "columns")[dim]
            for start in range(_HIDDEN - len(due) + 1):
                if values.equal(whole.narrow(dim, start, len(due))):
                    advice = (
                        f"The shards have {shard_sizes(_HIDDEN, sizes['tp'])} {lines}. This one "
                        'starts after all those before it along "tp", which need not be equal.'
                    )
                    said = f"has {lines} from {start} on, not {due.start}."
                    return Explanation("assumes_equal_shards", said, advice, "wrong_slice")
        advice = (
            "Print each box's `offsets` and `sizes` beside this shard's. A box may be cut in both "
            "dimensions, and is indexed from its own corner."
        )
        return Explanation(UNKNOWN, "has values in the wrong places.", advice)
