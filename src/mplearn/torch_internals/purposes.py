"""Tell from the stack why torch makes a call: for DDP, FSDP, DTensor and the like."""

from __future__ import annotations

import contextlib
import functools
import os
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from mplearn.torch_internals.frames import variables
from mplearn.torch_internals.graphs import next_node_number, node_number, running_node
from mplearn.torch_internals.module_names import module_name
from mplearn.torch_internals.operators import Request
from mplearn.torch_internals.reducers import reducers


class Purpose(NamedTuple):
    """What a call carries. `tracing/purposes.py` has the words for each role and occasion."""

    role: str
    names: Sequence[str] = ()
    occasion: str = ""  # what the program called, if the role does not say that
    family: int = 0  # equal on two ranks if `names` come from the same set of names
    number: int = 0  # which model or module of its group, counted from 1 in the order of first use
    values: tuple[float, ...] = ()  # the first few of the parameter whose gradient it carries


def in_torch(path: str) -> str:
    return os.path.join(os.path.dirname(torch.__file__), *path.split("/"))


ENGINE, FUNCTIONS = in_torch("autograd/graph.py"), in_torch("autograd/function.py")
CHECKPOINT, JOIN = in_torch("utils/checkpoint.py"), in_torch("distributed/algorithms/join.py")
_MODULE = in_torch("nn/modules/module.py")

# By file or folder, and then by function. "*" is any function. The innermost one gives the role.
_ROLES = {
    "nn/parallel/distributed.py": {
        "__init__": "ddp_start",
        "_pre_forward": "ddp_rebuild",
        "main_hook": "ddp_rebuild",
        "_sync_module_buffers": "ddp_buffers",
        "_match_all_reduce_for_bwd_pass": "ddp_bucket",
        "_match_unused_params_allreduce": "ddp_used",
        "_sync_final_model": "join",
        "_find_common_rank": "join",
        "_check_global_requires_backward_grad_sync": "join",
    },
    "distributed/utils.py": {"_verify_param_shape_across_processes": "ddp_shapes"},
    "distributed/algorithms/join.py": {
        "notify_join_context": "join",
        "_get_num_nonjoined_procs": "join",
        "_notify_procs_to_terminate": "join",
    },
    "nn/modules/_functions.py": {"forward": "batch_norm", "backward": "batch_norm_gradients"},
    "distributed/fsdp/_fully_shard/_fsdp_param_group.py": {
        "unshard": "fsdp_parameters",
        "post_backward": "fsdp_gradients",
    },
    "distributed/fsdp/_runtime_utils.py": {
        "_unshard": "fsdp_parameters",
        "_post_backward_hook": "fsdp_gradients",
    },
    "distributed/fsdp/_init_utils.py": {"_sync_module_params_and_buffers": "fsdp_start"},
    "distributed/tensor/_redistribute.py": {"redistribute_local_tensor": "redistribute"},
    "distributed/tensor/_api.py": {"distribute_tensor": "distribute"},
    "distributed/pipelining/schedules.py": {"_batch_p2p": "pipeline"},
}
# The outermost one gives the occasion.
_OCCASIONS = {
    "distributed/tensor/_api.py": {"full_tensor": "full_tensor"},
    "nn/modules/module.py": {"state_dict": "state_dict", "load_state_dict": "load_state_dict"},
    "nn/utils/clip_grad.py": {"*": "clip"},
    "distributed/fsdp/fully_sharded_data_parallel.py": {
        "clip_grad_norm_": "clip",
        "summon_full_params": "summon",
    },
    "distributed/fsdp/_optim_utils.py": {"*": "state_dict"},
    "distributed/optim/zero_redundancy_optimizer.py": {"consolidate_state_dict": "consolidate"},
    "distributed/checkpoint/state_dict.py": {"*": "checkpoint_state"},
    "distributed/checkpoint/state_dict_saver.py": {"*": "save"},
    "distributed/checkpoint/state_dict_loader.py": {"*": "load"},
}
_BY_FILE = {
    in_torch(path): (_ROLES.get(path, {}), _OCCASIONS.get(path, {}))
    for path in (*_ROLES, *_OCCASIONS)
}
# The simulator's stand-in for SyncBatchNorm's GPU kernels.
_ADAPTERS = os.path.join(os.path.dirname(os.path.dirname(__file__)), "simulator", "adapters.py")
_BY_FILE[_ADAPTERS] = {"sync_batch_norm": "batch_norm"}, {}
_STAGE = in_torch("distributed/pipelining/stage.py")
_HOOKS = in_torch("distributed/algorithms")


def may_tell(file: str) -> bool:
    return file in _BY_FILE or file in (ENGINE, _STAGE) or file.startswith(_HOOKS)


class TorchPurposes:
    """For one rank."""

    def __init__(self) -> None:
        self._names: weakref.WeakKeyDictionary[Any, tuple[str, int]] = weakref.WeakKeyDictionary()
        self._numbers: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()
        self._modules_seen: Counter[str] = Counter()
        self._batch_norm_nodes: deque[int] = deque(maxlen=1024)

    def of(self, request: Request, frames: Sequence[FrameType], is_native: bool) -> Purpose | None:
        """`frames` may tell, or are the program's innermost. `is_native`: C++ made the call."""
        found, occasion = None, ""
        for frame in frames:
            code = frame.f_code
            if code.co_filename == ENGINE and code.co_name == "_engine_run_backward":
                if not found and is_native:
                    found = _from_reducer(request)
                elif not found and self._batch_norm_nodes and (node := running_node()):
                    is_batch_norm = node_number(node) in self._batch_norm_nodes
                    found = Purpose("batch_norm_gradients") if is_batch_norm else None
                break
            if tables := _BY_FILE.get(code.co_filename):
                roles, occasions = tables
                occasion = occasions.get(code.co_name) or occasions.get("*") or occasion
                if not found and (role := roles.get(code.co_name)):
                    found = Purpose(role)
                    # Another version of torch may have other names, and a name is not worth a crash.
                    with contextlib.suppress(AttributeError, LookupError, TypeError):
                        found = self._read(role, frame, request)
            elif not found and code.co_filename == _STAGE and request.kind in ("send", "recv"):
                found = Purpose("pipeline", ["shapes"])
            elif (
                not found and code.co_argcount and "bucket" in code.co_varnames[: code.co_argcount]
            ):
                found = _from_hook(variables(frame)["bucket"], request)
            elif not found and "fut" in code.co_varnames[:1]:
                break  # a future's callback, which runs inside whatever has completed the future
        return (found or Purpose(""))._replace(occasion=occasion) if occasion else found

    def _read(self, role: str, frame: Any, request: Request) -> Purpose:
        local = variables(frame.f_back if role == "ddp_shapes" else frame)
        if role.startswith("ddp"):
            ddp: Any = local["self"] if isinstance(local["self"], nn.Module) else local["self"].ddp
            reducer, names = reducers.of(ddp), []
            if role == "ddp_rebuild":
                reducer.note_rebuilding(request.inputs[0])
            elif role == "ddp_buffers":
                buffers = ddp.named_module_buffers.items()
                names = [name for name, each in buffers if each.dtype == request.inputs[0].dtype]
            is_evaluating = role in ("ddp_rebuild", "ddp_buffers") and not ddp.module.training
            return Purpose(role, names, "evaluation" * is_evaluating, number=reducer.number)
        if role in ("fsdp_parameters", "fsdp_gradients"):
            unit = local["handle"] if "handle" in local else local["self"]  # FSDP1's or FSDP2's
            module = unit._fully_sharded_module if "handle" in local else unit.modules[0]
            name, family = self._name(unit, module, frame)
            return Purpose(role, [name], "", family, self._number(unit, request.group.group_name))
        if role == "batch_norm":
            if frame.f_code.co_filename == _ADAPTERS:  # its next node communicates in backward
                self._batch_norm_nodes.append(next_node_number())
            layer = next(iter(_running_modules(frame)), None)
            return Purpose(role, [self._name(layer, layer, frame)[0]] if layer else ())
        if role == "redistribute":
            old, new = local["current_spec"], local["target_spec"]
            return Purpose(role, [_change(old.shape, old.placements, new.placements)])
        if role == "pipeline":
            said = {f"fwd_{request.kind}": "activations", f"bwd_{request.kind}": "gradients"}
            return Purpose(role, [what for key, what in said.items() if key in f"{local['desc']}"])
        return Purpose(role)

    def _name(self, unit: Any, module: nn.Module, frame: FrameType) -> tuple[str, int]:
        if unit not in self._names:
            name, family = module_name(module, _running_modules(frame))
            self._names[unit] = name or type(module).__name__.removeprefix("FSDP"), family
        return self._names[unit]

    def _number(self, unit: Any, group_name: str) -> int:
        numbers = self._numbers.setdefault(unit, {})
        if group_name not in numbers:
            self._modules_seen[group_name] += 1
            numbers[group_name] = self._modules_seen[group_name]
        return numbers[group_name]


def _running_modules(frame: FrameType | None) -> Any:
    """Innermost first."""
    while frame := frame and frame.f_back:
        if frame.f_code.co_filename == _MODULE and isinstance(
            module := variables(frame).get("self"), nn.Module
        ):
            yield module


@functools.lru_cache(maxsize=256)
def _change(shape: Sequence[int], old: Sequence[Any], new: Sequence[Any]) -> str:
    return f"{list(shape)} from {list(old)} to {list(new)}"


def _from_reducer(request: Request) -> Purpose | None:
    """It runs when a parameter gets its gradient, or at the end of backward."""
    node = running_node()
    if request.kind != "all_reduce" or not (node is None or hasattr(node, "variable")):
        return None
    if not (reducer := reducers.holding(node and node.variable, request.group.group_name)):
        return None
    if request.inputs[0].dtype == torch.int32:
        return Purpose("ddp_used", number=reducer.number)
    names: Sequence[str] = ()
    with contextlib.suppress(RuntimeError, IndexError):  # tensors may have no values
        names = reducer.names_in(request.inputs[0])
    return Purpose("ddp_bucket", names, number=reducer.number)


def _from_hook(bucket: Any, request: Request) -> Purpose | None:
    """DDP insists that a communication hook calls its argument `bucket`."""
    if not isinstance(bucket, torch.distributed.GradBucket):
        return None
    parameters = bucket.parameters()
    if not (reducer := reducers.holding(parameters[0], request.group.group_name)):
        return Purpose("ddp_hook")
    names = [reducer.names.get(id(parameter), "?") for parameter in parameters]
    return Purpose("ddp_hook", names, number=reducer.number)
