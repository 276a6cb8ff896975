"""Find an order that real processes would not agree on, since each has its own hash seed.

Simulated ranks share one seed, so they do agree. The order is followed instead (`set_orders.py`).
"""

from __future__ import annotations

import ast
import contextlib
import functools
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from torch import Tensor

from mplearn.torch_internals.patching import all_patched
from mplearn.tracing.events import Event
from mplearn.tracing.hazards import Hazard
from mplearn.tracing.locations import Location, is_installed, owner_of
from mplearn.tracing.watches import CurrentWitness, Monitor, Sighting, Watch, Witness
from mplearn.watching.hash_order import set_orders
from mplearn.watching.hash_order.rewriting import rewritten
from mplearn.watching.hash_order.set_orders import OrderUsed
from mplearn.watching.taps import tapping

_MAKES_SETS = re.compile(rb"set\(|hash\(")
_OTHER_BYTES = 400_000  # of files that only may pass a set on. Rewriting that takes about a second
_SORT = (
    "Use `sorted(...)` on the set. For parameters or modules, keep a list, or remove repeats with "
    "`dict.fromkeys(...)`."
)
# By use: what happens, and what follows from it.
_WORDS = {
    "loop": ("This {call} is called for each item of a set", "unlike tensors meet"),
    "buffer": ("The buffer of this {call} is in the order of a set", "unlike values meet"),
    "part": ("Each rank takes its part by the order of a set", "items are used twice, or never"),
    "owner": ("This chooses a rank by a hash, or by a set's order", "the ranks disagree about it"),
    "state": (
        "This optimizer's state is matched by position to parameters in the order of a set",
        "parameters get one another's state",
    ),
}
_PAIRED = ("`{use}` gets something that was built in the order of a set", "unlike items are paired")


class HashOrderWatch(Watch):
    def hooks(self, current: CurrentWitness) -> Iterator[AbstractContextManager[Any]]:
        yield tapping(current)
        yield _rewriting(current)

    def started(self, rank: Witness, event: Event, inputs: list[Tensor]) -> None:
        set_orders.communicates(event, inputs)

    def monitor(self, world_size: int) -> Monitor:
        return _OrderMonitor()


@contextlib.contextmanager
def _rewriting(current: CurrentWitness) -> Iterator[None]:
    real_compile, real_get = SourceFileLoader.source_to_code, SourceFileLoader.get_code
    others: dict[str, int] = {}

    def source_to_code(loader: Any, data: Any, path: Any, *args: Any, **options: Any) -> Any:
        code = is_the_programs(path) and isinstance(data, bytes) and rewrite(data, str(path))
        return code or real_compile(loader, data, path, *args, **options)

    def get_code(loader: Any, name: str) -> Any:
        """Rewritten code never reaches `__pycache__`."""
        code = is_the_programs(loader.path) and rewrite(loader.get_data(loader.path), loader.path)
        return code or real_get(loader, name)

    def is_the_programs(path: Any) -> bool:
        return bool(current()) and owner_of(str(path)) == "user" and not is_installed(str(path))

    def rewrite(source: bytes, path: str) -> CodeType | None:
        if sum(others.values()) < _OTHER_BYTES:
            others[path] = len(source)
        is_wanted = path in others or _MAKES_SETS.search(source)
        return _compiled(source, path) if is_wanted and b"numba" not in source else None

    replacements = {"source_to_code": source_to_code, "get_code": get_code}
    try:
        with all_patched([(SourceFileLoader, *each) for each in replacements.items()]):
            yield
    finally:
        set_orders.forget_all()


@functools.lru_cache(maxsize=256)
def _compiled(source: bytes, path: str) -> CodeType | None:
    try:
        return compile(rewritten(ast.parse(source, path)), path, "exec", dont_inherit=True)
    except (SyntaxError, RecursionError):  # Python reports it, if the source itself is at fault
        return None


class _OrderMonitor(Monitor):
    """One rank's order harms nobody. It is a hazard once two ranks each rely on their own."""

    def __init__(self) -> None:
        self._uses: list[OrderUsed] = []  # a rank tells of each line once
        self._is_fixed = set_orders.seed_is_fixed()

    def seen(self, sighting: Sighting) -> None:
        if isinstance(sighting, OrderUsed) and (sighting.hashed_by, self._is_fixed) != (
            "seed",
            True,
        ):
            self._uses.append(sighting)

    def hazards(self) -> Iterator[Hazard]:
        alike: dict[tuple[str, object, Location | None], list[OrderUsed]] = {}
        for use in sorted(self._uses, key=lambda use: (use.location, use.rank)):
            line = use.location if use.use in ("part", "owner") else None
            alike.setdefault((use.use, use.contents, line), []).append(use)
        for (kind, _, _), uses in alike.items():
            starts, ranks = {use.start for use in uses}, {use.rank for use in uses}
            if kind != "part" or (0 in starts and len(starts) > 1):
                for use in uses:
                    if len(ranks if use.partners is None else ranks.intersection(use.partners)) > 1:
                        yield _hazard(use)


def _hazard(use: OrderUsed) -> Hazard:
    what, outcome = _WORDS.get(use.use, _PAIRED)
    is_a_hash = use.contents is None
    message = (
        "This chooses a rank by a hash, and each process computes another one."
        if is_a_hash
        else f"{what.format(call=use.call, use=use.use)}, and each process has its own order."
    )
    if use.source[:2] != use.location[:2]:
        message += f"\nThat comes from:\n  {use.source.with_source()}"
    fails_on = f"gloo and NCCL, where each process has its own hash seed and addresses: {outcome}"
    fix = "Use `zlib.crc32(name.encode())`, or the place in a sorted list." if is_a_hash else _SORT
    return Hazard("hash_order", (use.rank,), use.location, message, fails_on, fix)
