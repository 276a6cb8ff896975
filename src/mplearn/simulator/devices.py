"""Simulated GPUs. Every tensor really lies on the CPU, and its memory carries a label.

The program is told the label when it asks for a device. torch's own code is told the truth, so
that it takes its CPU paths. What torch makes for itself therefore has no label: its device is
unknown, and it is never complained about.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mplearn.layout import Cluster
from mplearn.performance.hardware import Hardware
from mplearn.simulator.cuda_dtypes import autocast_on_meta, use_gpu_dtypes
from mplearn.simulator.gpu_rng import GpuRng, draws
from mplearn.simulator.kernels import Kernels
from mplearn.simulator.labels import ON_HOST, Label, here, label_of, set_label
from mplearn.simulator.operations import TorchCall
from mplearn.simulator.streams import Streams
from mplearn.torch_internals.efficient_attention import efficient_attention
from mplearn.torch_internals.function_modes import default_device_in_force, factories, storage_of
from mplearn.torch_internals.meshes import is_on_a_cuda_mesh
from mplearn.torch_internals.observing import storages_of, tensors_in
from mplearn.torch_internals.operators import in_backward
from mplearn.tracing.hazards import Hazard
from mplearn.tracing.locations import Location, nearest_line
from mplearn.wording import count

_CPU = torch.device("cpu")
# What torch is told of a tensor on the host. It is known again by its identity.
_READ_FROM_HOST = torch.device("cpu")
_FAILS_ON = "GPUs, where it raises; CPUs pass"

# Operations whose tensors may be on different devices.
_MAY_MIX = {
    *("copy_", "set_", "to", "type_as", "view_as", "expand_as", "reshape_as", "resize_as_", "grad"),
    *("data", "is_same_size", "is_set_to", "_has_compatible_shallow_copy_type", "new_tensor"),
    *("tensor_split", "ctc_loss", "_pack_padded_sequence", "_pad_packed_sequence", "module_load"),
    *("_foreach_copy_", "backward", "result_type", "broadcast_tensors"),
}
_INDEXING = {"__getitem__", "__setitem__", "index_put_", "index_put"}  # CPU indices are allowed
_GIVES_LENGTHS = {"_pack_padded_sequence", "_pad_packed_sequence"}  # which stay on the host
_TAKES_LENGTHS = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_FROM_TENSOR = {"tensor", "as_tensor", "asarray"}


class _Choice(threading.local):
    """Each thread has a current GPU. A new thread starts with the one that was chosen last."""

    def __init__(self, latest: list[Any]) -> None:
        self.latest = latest
        self.current, self.chosen = latest


class Devices:
    """One rank's view of its node's GPUs."""

    check_placement: Callable[[Any, str, list[Tensor]], None]  # for a group, a call and its tensors

    hardware: Hardware | None = None  # that the run is measured for

    def __init__(
        self, rank: int, cluster: Cluster, report: Callable[[Hazard], None], seed: int
    ) -> None:
        self.rank, self.count = rank, cluster.gpus
        self.rng, self._choice = GpuRng(seed), _Choice([0, None])
        self.streams = Streams()
        self.kernels = Kernels(rank, self.streams, lambda: self.current, report)
        self._cluster, self.report = cluster, report
        # The answer for a tensor whose device is unknown, once the rank has used a GPU.
        self._guess: torch.device | None = None
        self.used: set[int] = set()  # the GPUs that the program has put tensors on
        self.loads: dict[tuple[int, Location], str] = {}  # those that it has loaded onto, and how

    @property
    def current(self) -> int:
        return self._choice.current

    @current.setter
    def current(self, gpu: int) -> None:
        self._choice.current = gpu

    @property
    def chosen(self) -> int | None:
        """The GPU that `set_device` or `device_id=` named."""
        return self._choice.chosen

    @chosen.setter
    def chosen(self, gpu: int) -> None:
        self._choice.chosen = gpu

    def index(self, device: Any) -> int:
        """The GPU that a device argument names."""
        if device is not None and not isinstance(device, int):
            device = torch.device(device).index
        index = self.current if device is None else device
        if not 0 <= index < self.count:
            local = self._cluster.local_rank(self.rank)
            mixed_up = index == self.rank != local
            raise RuntimeError(
                f"invalid device ordinal: there is no cuda:{index} on a node with "
                f"{count(self.count, 'GPU')}. "
                + (
                    f"That is this process's RANK. Choose its GPU by LOCAL_RANK, which is {local}."
                    if mixed_up
                    else "Simulate more with gpus= or --gpus."
                )
            )
        return index

    def choose(self, device: Any) -> None:
        self.current = self.chosen = self.index(device)
        self._choice.latest[:] = self.current, self.chosen

    @property
    def is_in_use(self) -> bool:
        return self._guess is not None or self.chosen is not None

    def start_on_local_rank(self) -> None:
        """A "cuda" mesh sets the rank's GPU, unless the program has used or chosen one."""
        if not self.is_in_use:
            self.choose(self._cluster.local_rank(self.rank))
        self._on_gpu(None)

    def run(self, op: TorchCall) -> Any:
        """Carry out a torch function on the CPU, as if on the devices that it names."""
        if op.name in ("device", "is_cuda", "is_cpu", "get_device", "_parse_to"):
            return self._answer(op)
        if op.name in ("pin_memory", "is_pinned"):
            return _pinning(op)
        if op.name == "type" and len(op.args) == 1 and not op.kwargs and op.by_user:
            is_on_gpu = self._device_of(op.args[0]).type == "cuda"
            return op.call().replace("torch.", "torch.cuda." if is_on_gpu else "torch.", 1)
        if op.name == "scaled_dot_product_attention" and is_on_a_cuda_mesh(op.tensors[0]):
            op.function = efficient_attention
        if op.name in ("numpy", "__array__") and op.by_program and _is_on_gpu(op.args[0]):
            message = "A tensor on a GPU cannot become a NumPy array."
            self.complain(message, "Call `.cpu()` on it first.")
        guess, pins = self._guess, op.kwargs.pop("pin_memory", False)
        placed, label = self._take_destination(op)
        if not placed:
            label = self._common_label(op)
        if guess and label != ON_HOST:
            use_gpu_dtypes(op)
        if label is None:
            autocast_on_meta(op)
        op.is_placed, op.label = placed, label
        if draws(op.name) and (gpu := self._whose_generator(op, label)) is not None:
            with self.rng.drawing(gpu):
                result = op.call()
        else:
            result = op.call()
        if placed and isinstance(result, Tensor) and _is_its_argument(result, op):
            if not _is_a_move(result, label, op, guess):
                return result
            result = result.clone()  # a move to another device is a copy
        if op.name in _GIVES_LENGTHS:
            set_label(result[1], Label(None, here()))
        for tensor in tensors_in(result):
            set_label(tensor, label)
        if pins and (storage := storage_of(result)) is not None:
            storage.mplearn_is_pinned = True
        if guess and label is None and _may_be_gpu_work(op):
            for tensor in tensors_in(result):
                for storage in storages_of(tensor):
                    vars(storage)["mplearn_seems_on_gpu"] = True
        return result

    def complain(self, message: str, fix: str) -> None:
        self.report(Hazard("device", (self.rank,), nearest_line(), message, _FAILS_ON, fix))

    def _whose_generator(self, op: TorchCall, label: Label | None) -> int | None:
        """The GPU whose default generator a random operation draws from, if it is not the CPU's."""
        if (given := op.kwargs.get("generator")) is not None:
            on_gpu = given.device.type == "cuda"
            if label and op.by_user and on_gpu != (label.gpu is not None):
                where = "a GPU" if on_gpu else "the CPU"
                self.complain(
                    f"`{op.name}` draws on {label}, with a generator for {where}.",
                    "Make the generator with `torch.Generator(device)`, for the tensor's device.",
                )
            return None
        if label := label or next(filter(None, map(label_of, op.tensors)), None):
            return label.gpu
        has_a_device = op.tensors or op.kwargs.get("device")  # which is unknown
        return self._guess.index if self._guess and has_a_device else None

    def _device_of(self, tensor: Tensor) -> torch.device:
        label = label_of(tensor)
        if label is None:
            return self._guess or _CPU
        return _CPU if label.gpu is None else torch.device("cuda", label.gpu)

    def _answer(self, op: TorchCall) -> Any:
        subject = op.args[0] if op.args else None
        if op.by_mover and label_of(subject) == Label(None):
            storage_of(subject).mplearn_label = None  # it sees no need to move what it really would
        if op.name == "device" and not op.by_user and label_of(subject) == ON_HOST:
            return _READ_FROM_HOST
        if type(subject) is int:  # a bare number means a GPU, which a CPU build does not know
            op.args = (f"cuda:{subject}", *op.args[1:])
        if (
            not isinstance(subject, Tensor)
            or op.name == "_parse_to"
            or not (op.by_user or op.by_offloader)
            or subject.is_meta
        ):
            return op.call()
        device = self._device_of(subject)
        on_gpu = device.type == "cuda"
        answers = {"device": device, "is_cuda": on_gpu, "is_cpu": not on_gpu}
        return answers.get(op.name, device.index if on_gpu else -1)

    def _take_destination(self, op: TorchCall) -> tuple[bool, Label | None]:
        """Whether the call says where its result goes, and where. Redirects it to the CPU."""
        device, rest = op.kwargs.get("device"), op.args[1:]
        if op.name in ("cuda", "cpu"):
            asked = rest[0] if rest else device
            op.function, op.args, op.kwargs = Tensor.cpu, op.args[:1], {}
            return True, self._on_gpu(asked) if op.name == "cuda" else Label(None, here())
        if op.name == "type" and rest and not isinstance(rest[0], torch.dtype):
            name = f"{rest[0]}".strip("<>'").rpartition("'")[2]
            if name.startswith("torch.cuda."):
                op.args = (op.args[0], name.replace("torch.cuda.", "torch."), *rest[1:])
                return True, self._on_gpu(None)
            if op.by_user:
                return True, Label(None, here())
        if op.name in ("to", "type_as") and rest and isinstance(rest[0], Tensor):
            return True, label_of(rest[0])
        if op.name == "to" and rest and isinstance(rest[0], str | int | torch.device):
            real, label = self._redirect(rest[0], op)
            op.args = (op.args[0], real, *rest[1:])
            return True, label
        if device is None and op.function in factories() and op.kwargs.get("out") is None:
            device = default_device_in_force()
            if device is None and not (
                op.name in _FROM_TENSOR and isinstance(next(iter(op.args), None), Tensor)
            ):
                return True, Label(None, here()) if op.by_program else None
        if device is None:
            return False, None
        op.kwargs["device"], label = self._redirect(device, op)
        return True, label

    def _redirect(self, device: Any, op: TorchCall) -> tuple[Any, Label | None]:
        if device is self._guess:
            return _CPU, None
        if isinstance(device, int) or torch.device(device).type == "cuda":
            return _CPU, self._on_gpu(device)
        # torch passes on the "cpu" that it read from a labelled tensor, so only a program means it.
        meant = op.means_host or (op.name == "to" and (device is _READ_FROM_HOST or op.by_mesh))
        return device, Label(None, here()) if meant and torch.device(device).type == "cpu" else None

    def _on_gpu(self, device: Any) -> Label:
        index = self.index(device)
        if self._guess is None or self._guess.index != index:
            self._guess = torch.device("cuda", index)
            self.used.add(index)
        return Label(index, here(), self.kernels.token)

    def _common_label(self, op: TorchCall) -> Label | None:
        """The device of the call's tensors, after checking that they have one in common."""
        labels = [*map(label_of, op.tensors)]
        if (
            labels
            and labels[0]
            and labels[0].gpu is not None
            and labels.count(labels[0]) == len(labels)
        ):
            return labels[0] if op.name != "grad" or len(labels) == 1 else None  # nearly every call
        labelled = [*zip(op.tensors, labels)]
        if op.name in _TAKES_LENGTHS:
            labelled = [(t, label) for t, label in labelled if t.is_floating_point()]
        gpus = [label for _, label in labelled if label and label.gpu is not None]
        if not gpus:
            known = labelled and all(label for _, label in labelled)
            return labelled[0][1] if known and (op.by_program or op.name == "clone") else None
        if op.name in _MAY_MIX or (op.name in _INDEXING and labelled[0][1] in (*gpus, None)):
            return labelled[0][1] if op.name != "grad" or len(labelled) == 1 else None
        # A scalar on the CPU may join any operation.
        strays = [
            label
            for t, label in labelled
            if label and label != gpus[0] and (t.dim() or label.gpu is not None)
        ]
        if strays and op.by_program:
            self.complain(
                f"`{op.name}` gets one tensor on {gpus[0]} and another on {strays[0]}."
                + strays[0].origin(),
                "Make a new tensor with `device=x.device` or `x.new_zeros(...)`, and move data "
                "with `.to(device)`. A module moves only its parameters and registered buffers.",
            )
        return None if strays and not op.by_program else gpus[0]


def _is_its_argument(result: Tensor, op: TorchCall) -> bool:
    is_same_dtensor = (
        is_on_a_cuda_mesh(result)
        and op.name in ("to", "cpu")
        and (storages_of(result) == storages_of(op.tensors[0]))
    )
    return is_same_dtensor or op.is_input(result)


def _is_a_move(
    tensor: Tensor, destination: Label | None, op: TorchCall, guess: torch.device | None
) -> bool:
    """`guess` is what the program has been told of tensors whose device is unknown."""
    source = label_of(tensor)
    if destination is None:
        return source == ON_HOST and guess is not None and op.name in ("to", "type_as")
    if source is None and destination.gpu is None:
        return guess is not None and op.means_host
    if source is None:
        is_there = guess and guess.index == destination.gpu and _seems_on_gpu(tensor)
        return not (is_there or is_on_a_cuda_mesh(tensor))
    return source != destination and (destination.gpu is not None or op.means_host)


def _seems_on_gpu(tensor: Tensor) -> bool:
    """For a tensor with no label. If it is not torch's work, it comes from a file or from NumPy."""
    is_marked = hasattr(storage_of(tensor), "mplearn_seems_on_gpu")
    return is_marked or in_backward() or is_on_a_cuda_mesh(tensor)


def _may_be_gpu_work(op: TorchCall) -> bool:
    names_a_device = op.is_placed and (op.tensors or op.kwargs.get("device"))
    return bool(names_a_device or op.by_mover) or any(
        _is_on_gpu(t) or _seems_on_gpu(t) for t in op.tensors
    )


def _pinning(op: TorchCall) -> Any:
    """A CPU build cannot pin memory, so the storage only gets a mark."""
    tensor = op.args[0]
    is_pinned = hasattr(storage_of(tensor), "mplearn_is_pinned")
    if op.name == "is_pinned":
        return is_pinned and op.by_user
    if is_pinned or not op.by_program or storage_of(tensor) is None:
        return tensor
    pinned = tensor.clone()
    set_label(pinned, Label(None, here()))
    storage_of(pinned).mplearn_is_pinned = True
    return pinned


def _is_on_gpu(tensor: Tensor) -> bool:
    label = label_of(tensor)
    return label is not None and label.gpu is not None
