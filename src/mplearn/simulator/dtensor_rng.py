"""Random numbers on DTensors, as on GPUs: shards get different values, and replicas the same.

torch does that by moving the offset of a GPU's generator. A CPU's generator has no offset.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from mplearn.simulator.devices import Devices
from mplearn.simulator.gpu_rng import drawing_from
from mplearn.torch_internals import meshes
from mplearn.torch_internals.patching import once_imported, patched


def random_dtensors(
    current: Callable[[], Devices | None],
) -> contextlib.AbstractContextManager[None]:
    def gpus() -> Devices:
        devices = current()
        assert devices
        return devices

    class Tracker:
        """It stands in for torch's `OffsetBasedRNGTracker`."""

        distribute_region_enabled = True

        def __init__(self, mesh: Any, run_state_sync: bool = True) -> None:
            if (
                run_state_sync
            ):  # every rank takes rank 0's state, unless the program has seeded them
                with gpus().rng.drawing(gpus().current):
                    state = torch.default_generator.get_state()
                    dist.group.WORLD.broadcast(state, 0).wait()  # type: ignore[union-attr]
                    torch.default_generator.set_state(state)

        @contextlib.contextmanager
        def _distribute_region(self, spec: Any, generator: Any = None) -> Iterator[None]:
            if not meshes.was_asked_for_cuda(spec.mesh):
                yield
                return
            with drawing_from(generator) if generator else gpus().rng.drawing(gpus().current):
                # Every rank draws this one number, so their states stay equal.
                seed = int(torch.ops.aten.randint(2**31, ()))
                own = torch.Generator().manual_seed(seed + meshes.shard_number(spec))
                with (
                    drawing_from(own)
                    if self.distribute_region_enabled
                    else contextlib.nullcontext()
                ):
                    yield

    @contextlib.contextmanager
    def patch(dtensor: Any) -> Iterator[None]:
        real = dtensor._random.is_rng_supported_mesh

        def is_supported(mesh: Any) -> bool:
            return meshes.was_asked_for_cuda(mesh) or real(mesh)

        with (
            patched(dtensor._random, "OffsetBasedRNGTracker", Tracker),
            patched(dtensor._random, "is_rng_supported_mesh", is_supported),
            patched(dtensor._dispatch, "is_rng_supported_mesh", is_supported),
        ):
            yield

    return once_imported("torch.distributed.tensor", patch)
