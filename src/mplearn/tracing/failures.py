"""Describe a rank's exception or overrun, in a form that can leave its process."""

from __future__ import annotations

import itertools
import re
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from types import FrameType

from mplearn.errors import RankError
from mplearn.tracing.locations import Location, PackageLine, own_lines
from mplearn.wording import paragraph

_SHOWN_LINES = 8

# For errors whose own words do not lead to the cause, by a pattern in those words.
_ADVICE = {
    "is not part of group": (
        "`src`, `dst` and `peer` are global ranks, also in a subgroup. Convert a group rank to a "
        "global rank with `dist.get_global_rank(group, group_rank)`."
    ),
    "returned an incorrect number of gradients": (
        "An autograd function's `backward` must return one value for each argument of `forward` "
        "after `ctx`, in the same order. Return None for an argument that is not a tensor, such as "
        "`dim` or `group`."
    ),
    "returned a gradient different than None at position": (
        "An autograd function's `backward` must return its values in the order of `forward`'s "
        "arguments, with None for each argument that is not a tensor."
    ),
    "returned an invalid gradient at index": (
        "The gradient that an autograd function's `backward` returns must have the shape of the "
        "tensor that its `forward` was given on this rank. If `forward` changes the shape, "
        "`backward` must change it back."
    ),
    "Torch not compiled with CUDA|Found no NVIDIA driver|No CUDA GPUs|have NCCL built in|_cuda_": (
        "This code needs GPUs. The backend `sim` can simulate them: for a function, pass "
        "`gpus=True`. If this run already had simulated GPUs, the code uses a part of CUDA that "
        "cannot be simulated."
    ),
    r"ProcessGroupNCCL|torch\.cuda\.\w+Tensor not available": (
        "The simulator cannot simulate this part of CUDA or NCCL. Add an option to your program "
        "that turns it off."
    ),
    "No backend type associated with device type cpu": (
        "NCCL communicates only tensors that are on a GPU. Put the tensor on the rank's GPU, even if "
        "it is only a scalar or a count."
    ),
    "CUDA_HOME|CUDAMismatch|Error building extension": (
        "The program compiles a custom GPU kernel, and the simulator keeps every tensor on the CPU. "
        "Use plain PyTorch instead. DeepSpeed compiles its own optimizers: add "
        '`"torch_adam": true` to the optimizer\'s `"params"`, or pass a torch optimizer to '
        '`initialize`. With offloading, also set `"zero_force_ds_cpu_optimizer": false`.'
    ),
    r"No module named '(triton|flash_attn|apex|transformer_engine|xformers)|"
    r"active drivers|with arguments from the 'CPU' backend|Cannot get CUDA generator": (
        "The simulator keeps every tensor on the CPU, so it cannot simulate a custom GPU kernel. "
        "Add an option to your program that uses plain PyTorch instead."
    ),
    "No backend type associated with device type cuda": (
        "The simulator cannot simulate this private call with a GPU as its device. For "
        "`_coalescing_manager`, leave `device` out."
    ),
    "If capturable=True": (
        "The simulator has no CUDA graphs. Leave `capturable` out, which changes no result."
    ),
}


@dataclass(frozen=True)
class Failure:
    rank: int
    exception: str
    message: str
    stack: tuple[Location, ...]  # innermost first
    traceback: str
    diagnosis: str = ""  # what only the rank could find out, and its fix

    @classmethod
    def of(cls, rank: int, error: BaseException) -> Failure:
        chain = [error]  # with its causes, since torch wraps some errors in vaguer ones
        while chain[-1].__cause__ and chain[-1].__cause__ not in chain:
            chain.append(chain[-1].__cause__)
        steps = [step for each in chain for step in traceback.walk_tb(each.__traceback__)][::-1]
        return cls(
            rank=rank,
            exception=type(error).__name__,
            message="\nCaused by ".join(
                "".join(traceback.format_exception_only(e)).strip() for e in chain
            ),
            stack=own_lines([frame for frame, _ in steps], [line for _, line in steps]),
            traceback="".join(traceback.format_exception(error)),
            diagnosis=_unused_parameters(chain[-1], [frame for frame, _ in steps]),
        )

    def as_error(self) -> RankError:
        lines = [f"Rank {self.rank} raised {self.exception}.", *format_stack(self.stack)]
        fixes = [fix for pattern, fix in _ADVICE.items() if re.search(pattern, self.message)]
        advice = [self.diagnosis] if self.diagnosis else [f"Fix: {fix}" for fix in fixes[:1]]
        lines += [self.message, *map(paragraph, advice)]
        return RankError("\n".join(lines), self.rank, self.traceback, self.exception)


def _unused_parameters(error: BaseException, frames: list[FrameType]) -> str:
    if "Expected to have finished reduction" not in str(error):
        return ""
    # These import torch, which a command must not do before it has checked its flags.
    from mplearn.torch_internals.reducers import unused_parameters
    from mplearn.tracing.hang_fixes import UNUSED_PARAMETERS
    from mplearn.tracing.purposes import format_unused

    names = unused_parameters(error, frames)
    return f"{format_unused(names)}\nFix: {UNUSED_PARAMETERS}" if names else ""


def format_stack(stack: Sequence[Location]) -> list[str]:
    """Outermost first, as Python prints it."""
    shown = stack[:_SHOWN_LINES][::-1]
    lines = [f"  {Location.with_source(location)}" for location in shown]
    if shown and isinstance(shown[0], PackageLine):
        lines[:0] = [f"  {shown[0].called_from.with_source()}", "  ..."]
    return [line for line, _ in itertools.groupby(lines)]  # a comprehension repeats its line
