"""The streams and events that a program gets from `torch.cuda` and `torch.accelerator`."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from mplearn.simulator.devices import Devices
from mplearn.simulator.labels import here
from mplearn.simulator.streams import DEFAULT, HOST, Mark
from mplearn.torch_internals.graphs import around_every_backward
from mplearn.torch_internals.patching import patched
from mplearn.tracing.locations import UNKNOWN, owner_of

_PRIORITIES = 0, -3  # the lowest and the highest
_CUDA_TYPE = 1  # torch's number for this type of device
_ADDRESS_STEP = 0x1000  # between the made-up addresses of two streams


class _StandIn:
    """torch's own classes cannot be made without CUDA. `isinstance` asks for `__class__` too."""

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise TypeError(f"cannot pickle '{self.__class__.__name__}' object")


class SimulatedStream(_StandIn):
    __class__ = torch.cuda.Stream  # type: ignore[assignment]
    device_type = _CUDA_TYPE

    def __init__(self, devices: Devices, gpu: int, stream_id: int) -> None:
        self._devices, self._streams = devices, devices.streams
        self.device, self.device_index, self.stream_id = torch.device("cuda", gpu), gpu, stream_id
        self.priority = 0 if stream_id == DEFAULT else self._streams.made[stream_id - 1][1]
        self.cuda_stream = self.native_handle = stream_id * _ADDRESS_STEP
        self._entered: list[_Switch] = []

    def wait_event(self, event: Any) -> None:
        if isinstance(event, SimulatedEvent):
            event.wait(self)
        else:
            self.wait_stream(None)

    def wait_stream(self, stream: Any) -> None:
        self._streams.wait_stream(self.stream_id, _or_current(self._devices, stream).stream_id)

    def record_event(self, event: SimulatedEvent | None = None) -> SimulatedEvent:
        event = event or SimulatedEvent(self._devices)
        event.record(self)
        return event

    def synchronize(self) -> None:
        self._streams.wait_stream(HOST, self.stream_id)

    def query(self) -> bool:
        self.synchronize()  # the work is always done, and from now on the host knows it
        return True

    def is_capturing(self) -> bool:
        return False

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return _PRIORITIES

    def __enter__(self) -> Self:
        self._entered.append(_Switch(self._devices, self))
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered.pop().undo()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SimulatedStream) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"

    @property
    def _key(self) -> tuple[int, int]:
        return self.device_index, self.stream_id


class SimulatedEvent(_StandIn):
    __class__ = torch.cuda.Event  # type: ignore[assignment]

    def __init__(self, devices: Devices, enable_timing: bool = False) -> None:
        self._devices, self._streams, self._is_timed = devices, devices.streams, enable_timing
        self.device: torch.device | None = None
        self._mark: Mark | None = None
        self._seconds = 0.0

    @property
    def cuda_event(self) -> int:
        return id(self) if self._mark else 0

    event_id = cuda_event

    def record(self, stream: Any = None) -> None:
        stream = _or_current(self._devices, stream)
        if self.device and self.device != stream.device:
            raise RuntimeError(
                f"Event device {self.device.index} does not match recording stream's device "
                f"{stream.device_index}."
            )
        self._devices.kernels.follows_host |= self._is_timed
        self.device, self._seconds = stream.device, time.perf_counter()
        self._mark = self._streams.record(stream.stream_id)

    def wait(self, stream: Any = None) -> None:
        if self._mark:  # a wait for an event that was never recorded does nothing
            self._streams.wait(_or_current(self._devices, stream).stream_id, self._mark)

    def synchronize(self) -> None:
        if self._mark:
            self._streams.wait(HOST, self._mark)

    def query(self) -> bool:
        self.synchronize()
        return True

    def elapsed_time(self, end_event: SimulatedEvent) -> float:
        """Milliseconds that the simulator took, which say nothing about a GPU's."""
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if not (self._mark and end_event._mark):
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not all(self._streams.follows(HOST, *at[:2]) for at in (self._mark, end_event._mark)):
            self._devices.kernels.races.complain(
                here() or UNKNOWN,
                "`elapsed_time` raises unless the GPU has reached both events, and nothing makes "
                "the host wait for that.",
                "Call `end.synchronize()` first.",
            )
        return (end_event._seconds - self._seconds) * 1000

    def ipc_handle(self) -> NoReturn:
        raise NotImplementedError(
            "The simulator cannot share an event between processes. Order the ranks with a "
            "collective, or run this code on real GPUs with the backend nccl."
        )

    def __repr__(self) -> str:
        return f"<torch.cuda.Event {hex(self.cuda_event) if self._mark else 'uninitialized'}>"


class _Switch:
    """Makes a stream and its GPU current, and remembers what was current before."""

    def __init__(self, devices: Devices, stream: SimulatedStream) -> None:
        self._devices, self._gpu = devices, devices.current
        self._before = _current_stream(devices, stream.device)
        _set_stream(devices, stream)

    def undo(self) -> None:
        _set_stream(self._devices, self._before)
        self._devices.current = self._gpu


def _gpu(devices: Devices, device: Any) -> int:
    if isinstance(device, str | torch.device) and torch.device(device).type != "cuda":
        raise ValueError(f"Expected a cuda device, but got: {device}")
    return devices.index(None if device == -1 else device)


def _or_current(devices: Devices, stream: Any) -> SimulatedStream:
    """torch's own code passes CPU streams. What it does on those runs on the current stream."""
    return stream if isinstance(stream, SimulatedStream) else _current_stream(devices)


def _current_stream(devices: Devices, device: Any = None) -> SimulatedStream:
    gpu = _gpu(devices, device)
    return SimulatedStream(devices, gpu, devices.streams.current(gpu))


def _default_stream(devices: Devices, device: Any = None) -> SimulatedStream:
    return SimulatedStream(devices, _gpu(devices, device), DEFAULT)


def _set_stream(devices: Devices, stream: Any) -> None:
    if isinstance(stream, SimulatedStream):
        if stream.stream_id != DEFAULT:
            devices.kernels.start(for_races=True)  # on this thread too
        devices.current = stream.device_index
        devices.streams.switch(stream.device_index, stream.stream_id)


def _synchronize(devices: Devices, device: Any = None) -> None:
    devices.streams.synchronize(_gpu(devices, device))


def _new_stream(
    devices: Devices, cls: type, device: Any = None, priority: int = 0, **ids: int
) -> SimulatedStream:
    if "stream_id" in ids:
        return SimulatedStream(devices, ids["device_index"], ids["stream_id"])
    gpu, priority = _gpu(devices, device), max(min(priority, _PRIORITIES[0]), _PRIORITIES[1])
    devices.kernels.start(for_races=True)
    return SimulatedStream(devices, gpu, devices.streams.new(gpu, priority))


def _external_stream(
    devices: Devices, cls: type, stream_ptr: int, device: Any = None
) -> SimulatedStream:
    stream_id, rest = divmod(stream_ptr, _ADDRESS_STEP)
    if rest or not 0 <= stream_id <= len(devices.streams.made):
        raise NotImplementedError(
            "The simulator cannot simulate a stream that was made outside torch. "
            "Make it with torch.cuda.Stream()."
        )
    return SimulatedStream(devices, _gpu(devices, device), stream_id)


def _new_event(
    devices: Devices, cls: type, enable_timing: bool = False, *args: Any, **kwargs: Any
) -> SimulatedEvent:
    return SimulatedEvent(devices, enable_timing)


def _enter(devices: Devices, context: Any) -> None:
    is_ours = isinstance(context.stream, SimulatedStream)
    vars(context).setdefault("entered", []).append(is_ours and _Switch(devices, context.stream))


def _exit(devices: Devices, context: Any, *exception: object) -> None:
    if switch := context.entered.pop():
        switch.undo()


def _record_stream(devices: Devices, tensor: Tensor, stream: Any) -> None:
    if isinstance(stream, SimulatedStream):
        devices.kernels.record_stream(tensor, stream.stream_id)


def _cpu_stream_waits(devices: Devices, cpu_stream: Any, other: Any) -> None:
    """The program may hand FSDP a stream or an event of its own."""
    if isinstance(other, SimulatedStream):
        other = other.record_event()
    if isinstance(other, SimulatedEvent):
        other.wait()


# Each answer takes the rank's devices, then the call's own arguments.
ANSWERS: list[tuple[Any, str, Callable[..., Any]]] = [
    *((module, "current_stream", _current_stream) for module in (torch.cuda, torch.accelerator)),
    *((module, "set_stream", _set_stream) for module in (torch.cuda, torch.accelerator)),
    *((module, "synchronize", _synchronize) for module in (torch.cuda, torch.accelerator)),
    (torch.cuda, "default_stream", _default_stream),
    (torch.cuda, "is_current_stream_capturing", lambda devices: False),
    (torch.cuda.Stream, "__new__", _new_stream),
    (torch.cuda.ExternalStream, "__new__", _external_stream),
    (torch.cuda.Event, "__new__", _new_event),
    (torch.cuda.StreamContext, "__enter__", _enter),
    (torch.cuda.StreamContext, "__exit__", _exit),
    (Tensor, "record_stream", _record_stream),
    *((torch.cpu.Stream, name, _cpu_stream_waits) for name in ("wait_stream", "wait_event")),
]


@contextlib.contextmanager
def stream_hooks(current: Callable[[], Devices | None]) -> Iterator[None]:
    real_wait = torch._C.Future.wait

    def during_backward(roots: Any) -> Any:
        devices = current()
        return devices.kernels.during_backward(roots) if devices else contextlib.nullcontext()

    def wait(future: Any) -> Any:
        # A future that is done got its result on some stream that waited for a call.
        if (devices := current()) and devices.streams.made and future.done():
            streams = devices.streams
            for other in list(streams.waited_for_calls):
                streams.wait_stream(streams.current(devices.current), other, takes_time=False)
        return real_wait(future)

    def generic(real: Any, simulated: type, new: Callable[..., Any]) -> type:
        """`torch.Stream` and `torch.Event` are written in C, so they can only be replaced whole."""

        class Generic(type):
            def __instancecheck__(cls, instance: object) -> bool:
                return isinstance(instance, (real, simulated))

            def __subclasscheck__(cls, subclass: type) -> bool:
                return issubclass(subclass, real)

        def make(cls: type, *args: Any, **kwargs: Any) -> Any:
            devices, by_torch = current(), owner_of(sys._getframe(1).f_code.co_filename) == "torch"
            device = args[0] if args else kwargs.get("device")
            if devices and not by_torch and str(device) != "cpu":
                return new(devices, cls, *args, **kwargs)
            return real.__new__(real if cls is replacement else cls, *args, **kwargs)

        replacement = Generic(real.__name__, (real,), {"__new__": make, "__module__": "torch"})
        return replacement

    def new_event(devices: Devices, cls: type, device: Any = None, **flags: bool) -> Any:
        return _new_event(devices, cls, **flags)

    with (
        around_every_backward(during_backward),
        patched(torch._C.Future, "wait", wait),
        patched(torch, "Stream", generic(torch.Stream, SimulatedStream, _new_stream)),
        patched(torch, "Event", generic(torch.Event, SimulatedEvent, new_event)),
        patched(torch.cuda.Stream, "priority_range", staticmethod(SimulatedStream.priority_range)),
    ):
        yield
