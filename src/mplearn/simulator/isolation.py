"""Give each rank its own copy of what a process would own, by swapping it at every hand-over."""

from __future__ import annotations

import builtins
import contextlib
import logging
import operator
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed.nn  # now, since its functions keep the default group of the time

from mplearn.layout import Cluster
from mplearn.simulator import generators
from mplearn.simulator.modules import LocalModules
from mplearn.torch_internals import function_modes, gpu_paths, groups, meshes
from mplearn.tracing.output import LabelledOutput

SIMULATION_VARIABLES = {
    "USE_HUB_KERNELS": "0",  # or Hugging Face's libraries would fetch custom kernels for the GPU
    "TORCHDYNAMO_DISABLE": "1",  # a compiled function would hide its calls
    "TORCH_FR_BUFFER_SIZE": "0",  # the flight recorder is one for the process, and would complain
}

# A new rank's value, from its number and the host's value.
Fresh = Callable[[int, Any], Any]


def _inherited(rank: int, host: Any) -> Any:
    return host


class Attribute(NamedTuple):
    """Process-wide state that is simply an entry of some object's `__dict__`."""

    owner: dict[str, Any]
    name: str
    fresh: Fresh = _inherited


class Slot(NamedTuple):
    """Process-wide state that takes functions to get at."""

    read: Callable[[], Any]
    write: Callable[[Any], object]
    fresh: Fresh = _inherited


class Isolation:
    def __init__(
        self, attributes: Sequence[Attribute], slots: Sequence[Slot], settings: Sequence[Slot]
    ) -> None:
        """`settings` are slots that seldom differ between ranks, and are written only if they do."""
        self._owners, self._names, self._fresh_attributes = zip(*attributes)
        self._readers, self._writers, self._fresh_slots = zip(*settings, *slots)
        self._settings = len(settings)
        self._current: int | None = None  # None is the host: the process that called `run`
        self._saved: dict[int | None, tuple[list[Any], list[Any]]] = {}

    def switch(self, rank: int | None) -> None:
        """Its loops are `map`s, which run in C: this happens at nearly every call."""
        if rank == self._current:
            return
        before = list(map(operator.call, self._readers))
        self._saved[self._current] = list(map(dict.get, self._owners, self._names)), before
        if rank not in self._saved:
            attributes, slots = self._saved[None]
            self._saved[rank] = (
                [fresh(rank, host) for fresh, host in zip(self._fresh_attributes, attributes)],
                [fresh(rank, host) for fresh, host in zip(self._fresh_slots, slots)],
            )
        attributes, slots = self._saved[rank]
        list(map(operator.setitem, self._owners, self._names, attributes))
        first = self._settings
        if before[:first] != slots[:first]:
            for write, old, new in zip(self._writers[:first], before, slots):
                if old != new:
                    write(new)
        list(map(operator.call, self._writers[first:], slots[first:]))
        self._current = rank


@contextlib.contextmanager
def isolated_ranks(cluster: Cluster, folders: Sequence[str], seed: int) -> Iterator[Isolation]:
    outputs: list[LabelledOutput] = []

    def labelled(rank: int, host: Any) -> LabelledOutput:
        outputs.append(LabelledOutput.for_rank(host, rank))
        return outputs[-1]

    def variables(rank: int, host: dict[bytes, bytes]) -> dict[bytes, bytes]:
        added = cluster.environment(rank) | SIMULATION_VARIABLES
        return host | {name.encode(): value.encode() for name, value in added.items()}

    def copied(rank: int, host: list[Any]) -> list[Any]:
        return list(host)

    # DTensor's C++ code drops this logger as a thread exits, without the GIL. If that frees it,
    # the process aborts. So the host must own it.
    logging.getLogger("torch.distributed.tensor._dispatch")
    modules, generator = LocalModules(folders), torch.default_generator
    attributes = [
        *(
            Attribute(owner, name, lambda *_, make=make: make())
            for owner, name, make in (*groups.world_state(), function_modes.default_device_state())
        ),
        Attribute(vars(os.environ), "_data", variables),
        Attribute(vars(sys), "stdout", labelled),
        Attribute(vars(sys), "stderr", labelled),
        Attribute(vars(sys), "argv", copied),
        Attribute(vars(sys), "path", copied),
        Attribute(vars(sys), "excepthook"),  # every `init_process_group` wraps it
        Attribute(vars(builtins), "print"),  # scripts replace it to silence all ranks but one
        Attribute(vars(warnings), "filters", copied),
        Attribute(vars(logging.root), "handlers", copied),
        Attribute(vars(logging.root.manager), "loggerDict", lambda _, host: dict(host)),
    ]
    settings = [
        Slot(_folder, _change_folder),
        *(Slot(*switch) for switch in gpu_paths.SWITCHES),
        Slot(torch.get_default_dtype, torch.set_default_dtype),
        Slot(meshes.rng_tracker, meshes.set_rng_tracker, lambda *_: None),
        Slot(meshes.loss_parallel_is_on, meshes.set_loss_parallel),
        Slot(lambda: logging.root.level, logging.root.setLevel),
        Slot(lambda: logging.root.manager.disable, logging.disable),
    ]
    slots = [
        Slot(modules.take_out, modules.put_in, lambda *_: modules.fresh()),
        Slot(
            generator.get_state,
            generator.set_state,
            lambda rank, _: torch.Generator().manual_seed(seed + rank).get_state(),
        ),
        *(
            Slot(each.read, each.write, lambda rank, _: seed + rank)
            for each in (generators.pythons(), generators.numpys())
        ),
    ]
    isolation = Isolation(attributes, slots, settings)
    with _c_environment_restored():
        try:
            yield isolation
        finally:
            isolation.switch(None)
            for output in outputs:
                output.finish()


def _folder() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been removed
        return None


def _change_folder(folder: str | None) -> None:
    if folder:
        with contextlib.suppress(FileNotFoundError):
            os.chdir(folder)


@contextlib.contextmanager
def _c_environment_restored() -> Iterator[None]:
    """`os.environ` writes through to the C environment, which later subprocesses inherit."""
    touched: set[bytes] = set()
    real_put, real_unset = os.putenv, os.unsetenv

    def noting(function: Callable[..., None]) -> Callable[..., None]:
        def noted(key: Any, *value: Any) -> None:
            touched.add(os.fsencode(key))
            function(key, *value)

        return noted

    os.putenv, os.unsetenv = noting(real_put), noting(real_unset)
    try:
        yield
    finally:
        os.putenv, os.unsetenv = real_put, real_unset
        for key in touched:
            if key in os.environb:
                real_put(key, os.environb[key])
            else:
                real_unset(key)
