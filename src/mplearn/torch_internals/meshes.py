"""What DTensor and its relatives keep for the whole process, and must not share between ranks."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from mplearn.torch_internals.patching import patched

_never_reused = itertools.count(1)
_identities: dict[int, int] = {}  # of the meshes of each rank in the current run


@contextlib.contextmanager
def meshes_by_rank(
    current_rank: Callable[[], int | None], on_cuda_mesh: Callable[[], None]
) -> Iterator[None]:
    """Make each rank's meshes unequal to every other's, and put "cuda" meshes on the CPU.

    DTensor caches its decisions by mesh, and equal meshes would share a rank's own offsets.
    """
    real_init = DeviceMesh.__init__

    def init(mesh: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        if (rank := current_rank()) is None:
            return real_init(mesh, device_type, *args, **kwargs)
        real_init(mesh, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)
        mesh._asked_for_cuda = device_type == "cuda"
        if mesh._asked_for_cuda and kwargs.get("_init_backend", True):
            on_cuda_mesh()
        mesh._thread_id = _identities.setdefault(rank, next(_never_reused))
        return None

    try:
        # DTensor's fake tensors call this. With a CUDA build and no GPU it leaves a pointer into
        # the calling thread, and the next run would crash on it.
        no_fake_guard = patched(torch._C, "_ensureCUDADeviceGuardSet", lambda: None)
        with patched(DeviceMesh, "__init__", init), no_fake_guard:
            yield
    finally:
        if _identities:
            _identities.clear()
            _clear_dtensor_caches()


def was_asked_for_cuda(mesh: DeviceMesh) -> bool:
    return getattr(mesh._get_root_mesh(), "_asked_for_cuda", False)


def is_on_a_cuda_mesh(tensor: Any) -> bool:
    mesh = getattr(getattr(tensor, "_spec", None), "mesh", None)
    return mesh is not None and was_asked_for_cuda(mesh)


def is_gpu_shard_of(tensor: Any, rank: int) -> bool:
    """Whether it is a DTensor on that rank's GPU, and is not left over from an earlier run."""
    if not is_on_a_cuda_mesh(tensor):
        return False
    return tensor._spec.mesh._get_root_mesh()._thread_id == _identities.get(rank, -1)


def shard_number(spec: Any) -> int:
    """Which of a DTensor's shards this rank has. Replicas have the same number."""
    number = 0
    for dim, (placement, index) in enumerate(
        zip(spec.placements, spec.mesh.get_coordinate() or ())
    ):
        if not (placement.is_replicate() or placement.is_partial()):
            number = number * spec.mesh.size(dim) + index
    return number


def rng_tracker() -> Any:
    return getattr(sys.modules.get("torch.distributed.tensor._random"), "_rng_tracker", None)


def set_rng_tracker(tracker: Any) -> None:
    if module := sys.modules.get("torch.distributed.tensor._random"):
        vars(module)["_rng_tracker"] = tracker


def _clear_dtensor_caches() -> None:
    """Their entries for this run's meshes can never be hit again."""
    modules = [
        m for name, m in list(sys.modules.items()) if name.startswith("torch.distributed.tensor")
    ]
    members = [member for module in modules for member in vars(module).values()]
    members += [m for cls in members if isinstance(cls, type) for m in vars(cls).values()]
    members += [member.__func__ for member in members if isinstance(member, staticmethod)]
    for member in members:
        if type(member).__name__ == "_lru_cache_wrapper":
            member.cache_clear()
    for module in modules:
        vars(module).get("_planner_cache", {}).clear()


def _dispatcher() -> Any:
    dtensor = getattr(sys.modules.get("torch.distributed.tensor._api"), "DTensor", None)
    return dtensor and dtensor._op_dispatcher


def loss_parallel_is_on() -> bool:
    loss = sys.modules.get("torch.distributed.tensor.parallel.loss")
    operators = getattr(loss, "customized_loss_ops", None)
    return bool(operators) and operators.keys() <= _dispatcher()._custom_op_handlers.keys()  # type: ignore[union-attr]


def set_loss_parallel(on: bool) -> None:
    loss = sys.modules["torch.distributed.tensor.parallel.loss"]
    loss._enable_custom_loss_ops() if on else loss._disable_custom_loss_ops()


def checkpoints_saved_at_once(
    on_a_rank: Callable[[], bool],
) -> contextlib.AbstractContextManager[None]:
    """`dcp.async_save` communicates from a thread of its own. Have the rank's thread do it."""
    real_submit = ThreadPoolExecutor.submit

    def submit(pool: ThreadPoolExecutor, fn: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        saves = (
            getattr(fn, "__module__", "") == "torch.distributed.checkpoint._async_thread_executor"
        )
        if not (saves and on_a_rank()):
            return real_submit(pool, fn, *args, **kwargs)
        future: Future[Any] = Future()
        future.set_result(fn(*args, **kwargs))
        return future

    return patched(ThreadPoolExecutor, "submit", submit)
