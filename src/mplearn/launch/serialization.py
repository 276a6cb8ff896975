"""Copy a function and its data to each rank, and the results back. The same on every backend."""

import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Callable, Iterable, Sequence
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from cloudpickle.cloudpickle import _make_skeleton_class, _make_skeleton_enum
from torch import Tensor, nn

from mplearn.errors import CannotCopyError
from mplearn.torch_internals.patching import patched


class PickledCall:
    """A function with its arguments, pickled once and opened once by each rank."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        pickler = CopyingPickler()
        try:
            with patched(cloudpickle.cloudpickle, "_find_imported_submodules", _submodules_in_use):
                pickler.dump((fn, tuple(args)))
            pickler.dump(list(pickler.copied_classes))
        except Exception as error:
            raise CannotCopyError(
                f"Cannot copy the function to the ranks: {error}. "
                "Each rank gets a copy of the arguments and of every global that the function "
                "uses. Create such an object inside the function."
            ) from None
        self.data = pickler.buffer.getvalue()
        self.code = pickler.code
        self._classes = pickler.copied_classes

    def open_result(self, data: bytes) -> Any:
        return _Unpickler(data, self._classes).load()


def call(data: bytes) -> bytes:
    """On a rank: open a `PickledCall`, call its function, and pack the result."""
    unpickler = _Unpickler(data)
    fn, args = unpickler.load()
    classes = unpickler.load()
    for cls in classes:
        if cls.__module__ == "__main__":  # where `all_gather_object` will look for it
            setattr(sys.modules["__main__"], cls.__name__, cls)
    result = fn(*args)
    pickler = _ResultPickler(classes) if classes else CopyingPickler()
    try:
        pickler.dump(result)
    except Exception as error:
        raise TypeError(
            f"The function's result cannot be copied out of the rank: {error}. "
            "Return tensors and plain values, not process groups or layers that hold one."
        ) from None
    return pickler.buffer.getvalue()


class CopyingPickler(cloudpickle.Pickler):
    def __init__(self) -> None:
        self.buffer = io.BytesIO()
        self.copied_classes: list[type] = []  # those that no import could find, as from a cell
        self.code: list[Any] = []  # every function, class and module that it has met
        super().__init__(self.buffer)

    def reducer_override(self, obj: Any) -> Any:
        if obj is _tensor or obj is _storage:
            return NotImplemented  # by name, without the search that cloudpickle makes first
        if isinstance(obj, FunctionType | type | ModuleType):
            self.code.append(obj)
        if type(obj) is CodeType:  # cloudpickle drops the file's name, which diagnoses need
            return marshal.loads, (marshal.dumps(obj),)
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:  # torch.backends.cudnn, say
            return importlib.import_module, (obj.__name__,)
        if isinstance(obj, type) and obj.__module__.startswith("torch.") and (name := _alias(obj)):
            return getattr, (sys.modules[obj.__module__], name)
        # torch's own way goes through `torch.save`, which would be most of a small run's time.
        if type(obj) in (Tensor, nn.Parameter) and _is_plain(obj):
            data = obj.detach().cpu()
            view = data.storage_offset(), tuple(data.shape), data.stride()
            kind = type(obj) is nn.Parameter, obj.requires_grad
            return _tensor, (data.untyped_storage(), data.dtype, view, *kind)
        if type(obj) is torch.UntypedStorage and obj.device.type == "cpu":
            return _storage, (bytearray(torch.empty(0, dtype=torch.uint8).set_(obj).numpy().data),)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and len(reduced) > 2:
            self.copied_classes.append(obj)
        return reduced


class _ResultPickler(CopyingPickler):
    """Names the classes that came with the call, so that results are instances of the originals."""

    def __init__(self, classes: list[type]) -> None:
        self._positions = {id(cls): position for position, cls in enumerate(classes)}
        super().__init__()

    def persistent_id(self, obj: Any) -> int | None:
        return self._positions.get(id(obj))


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, classes: Sequence[type] = ()) -> None:
        super().__init__(io.BytesIO(data))
        self._classes = classes

    def persistent_load(self, position: Any) -> type:
        return self._classes[position]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if found in (_make_skeleton_class, _make_skeleton_enum):
            # Given the id that it takes second to last, cloudpickle would reuse the original class
            # and overwrite its methods. Each rank needs a class of its own.
            return lambda *args: found(*args[:-2], None, args[-1])
        return found


def _submodules_in_use(code: CodeType, values: Iterable[Any]) -> list[ModuleType]:
    """Such as `torch.distributed.fsdp`, which a rank must import though the code names only `torch`.

    cloudpickle finds them by reading all of `sys.modules`, which is slow with torch's thousands.
    """
    packages = [value.__name__ for value in values if isinstance(value, ModuleType)]
    found = []
    for package in packages:  # which grows as we go
        for name in code.co_names:
            if module := sys.modules.get(f"{package}.{name}"):
                packages.append(f"{package}.{name}")
                found.append(module)
    return found


def _alias(cls: type) -> str | None:
    """The name of a class that its module exports under another than its own, as SDPBackend."""
    names = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    if names.get(cls.__qualname__) is cls:
        return None
    return next((name for name, value in names.items() if value is cls), None)


def _is_plain(tensor: Tensor) -> bool:
    special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    lazy = tensor.is_conj() or tensor.is_neg()
    return tensor.layout == torch.strided and not (special or lazy or vars(tensor))


def _storage(data: bytearray) -> torch.UntypedStorage:
    if not data:
        return torch.UntypedStorage()
    return torch.frombuffer(data, dtype=torch.uint8).clone().untyped_storage()


def _tensor(
    storage: torch.UntypedStorage,
    dtype: torch.dtype,
    view: tuple[int, tuple[int, ...], tuple[int, ...]],
    is_parameter: bool,
    requires_grad: bool,
) -> Tensor:
    tensor = torch.empty(0, dtype=dtype, device="cpu").set_(storage, *view)
    return (
        nn.Parameter(tensor, requires_grad)
        if is_parameter
        else tensor.requires_grad_(requires_grad)
    )
