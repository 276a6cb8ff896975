"""Which backend a request means on this machine, and the environment that each one needs.

torch is imported only where it is needed, so that a bad request is refused at once.
"""

import os
import re
import sys
import warnings

from mplearn.errors import UsageError
from mplearn.layout import MAX_RANKS, Cluster
from mplearn.wording import count

BACKENDS = ("sim", "gloo", "nccl", "auto")
MAX_PROCESSES = 64
START_UP_SECONDS = 120.0  # that CUDA and NCCL may take to start, outside a run's time limits
BACKEND_VARIABLE = "MPLEARN_BACKEND"
SHARE_GPU_VARIABLE = "MPLEARN_SHARE_GPU"
SHARED_GPU_NOTE = "ranks share GPUs: for correctness only, timings mean nothing"

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def gpu_count() -> int:
    """How many GPUs the driver lists. This does not start CUDA, and CUDA may fail to start."""
    import torch

    return torch.cuda.device_count() if torch.distributed.is_nccl_available() else 0


def why_not_nccl(ranks: int, share_gpu: bool = False) -> str | None:
    """Why this machine cannot run that many NCCL ranks, or None if it can."""
    import torch

    if not torch.distributed.is_nccl_available():
        return f"this build of torch ({torch.__version__}) has no NCCL"
    if gpu_count() == 0:
        return "torch sees no GPU"
    if cause := why_cuda_cannot_start():
        return f"torch sees {count(gpu_count(), 'GPU')}, but CUDA cannot start ({cause})"
    if gpu_count() < ranks and not share_gpu:
        return f"{count(ranks, 'rank')} need a GPU each and torch sees {gpu_count()}"
    return None


def why_cuda_cannot_start() -> str | None:
    """CUDA's own reason, such as an old driver. The fork server must never call this."""
    import torch

    # With this variable `is_available` only counts GPUs, as `device_count` does.
    setting = os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    try:
        with warnings.catch_warnings(action="ignore"):  # `init` raises the same text
            if torch.cuda.is_available():
                return None
            torch.cuda.init()
    except Exception as error:
        return re.split(r"\.\s|\n", str(error).strip())[0].rstrip(".")
    finally:
        if setting is not None:
            os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = setting
    return "torch.cuda.is_available() is False"


def choose_backend(backend: str, ranks: int, share_gpu: bool = False) -> tuple[str, str]:
    """The backend to use, and a remark for the user where that is not obvious."""
    if backend not in BACKENDS:
        raise UsageError(f"Unknown backend {backend!r}. Choose one of: {', '.join(BACKENDS)}.")
    if backend in ("sim", "gloo"):
        return backend, ""
    reason = why_not_nccl(ranks, share_gpu)
    if reason and backend == "auto":
        return "gloo", f"using gloo on the CPU, because {reason}"
    if reason:
        sharing = ", or share_gpu=True for correctness only" if not why_not_nccl(1) else ""
        raise UsageError(f"Cannot use NCCL: {reason}. Use the backend gloo or sim{sharing}.")
    if gpu_count() < ranks:
        return "nccl", f"using NCCL; {SHARED_GPU_NOTE}"
    return "nccl", f"using NCCL on {count(ranks, 'GPU')}" if backend == "auto" else ""


def check_world_size(world_size: int, simulated: bool) -> None:
    Cluster(world_size)
    if simulated and world_size > MAX_RANKS:
        raise UsageError(f"The simulator runs at most {MAX_RANKS} ranks, not {world_size}.")
    if not simulated and world_size > MAX_PROCESSES:
        raise UsageError(
            f"mplearn starts at most {MAX_PROCESSES} processes, not {world_size}. "
            f"The backend sim runs up to {MAX_RANKS} ranks."
        )


def backend_environment(backend: str, share_gpu: bool) -> dict[str, str]:
    """Tells a script's `mplearn.process_group` what its launcher was asked for."""
    return {BACKEND_VARIABLE: backend, SHARE_GPU_VARIABLE: str(int(share_gpu))}


def loopback_environment() -> dict[str, str]:
    """Keeps a one-machine run off the network, where the host's name may not even resolve."""
    return {"GLOO_SOCKET_IFNAME": _LOOPBACK, "NCCL_SOCKET_IFNAME": _LOOPBACK}


def allow_shared_gpus(local_ranks: int) -> None:
    """NCCL refuses two ranks on one GPU of one host, so each rank claims to be its own host."""
    if 0 < gpu_count() < local_ranks:
        os.environ.update(
            NCCL_HOSTID=f"mplearn-rank-{os.environ['RANK']}",
            NCCL_NET="Socket",  # or NCCL would try plugins and InfiniBand first
            NCCL_SOCKET_IFNAME=_LOOPBACK,
            LOCAL_RANK=str(int(os.environ["LOCAL_RANK"]) % gpu_count()),  # a script's GPU
        )


def start_group(backend: str, local_rank: int, local_ranks: int, **options: object) -> None:
    """`init_process_group`, after the steps that NCCL needs first."""
    # An optimizer imports this, and its default arguments hold on to the default group if there is
    # one by then. gloo's threads would outlive `destroy_process_group`, and can abort the exit.
    import torch.distributed.nn

    if backend == "nccl":
        allow_shared_gpus(local_ranks)
        gpu = torch.device("cuda", local_rank % gpu_count())
        torch.cuda.set_device(gpu)
        options["device_id"] = gpu
    torch.distributed.init_process_group(backend, **options)  # type: ignore[arg-type]


def warm_up_gpu() -> None:
    """Pay now for what the first optimizer, matmul and collective would load."""
    import torch._dynamo

    x = torch.ones(8, 8, device="cuda")
    torch.distributed.all_reduce(x @ x)
    torch.cuda.synchronize()


def python_environment() -> dict[str, str]:
    """The environment for a new Python process that must import this very copy of mplearn."""
    source_folder = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    if os.path.basename(source_folder) in ("site-packages", "dist-packages"):
        return dict(os.environ)
    paths = [source_folder, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
