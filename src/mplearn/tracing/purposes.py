"""Say what a call carries, and what its user must know if torch made it."""

from collections.abc import Sequence

from mplearn.tracing.events import Event
from mplearn.wording import format_list

# By role: the words, and the words to add if the names are known.
_WORDS = {
    "ddp_shapes": ("DDP's check that all ranks have the same parameter shapes", ""),
    "ddp_start": ("DDP's initial broadcast of parameters and buffers", ""),
    "ddp_buffers": ("DDP's buffer broadcast in forward", ": {}"),
    "ddp_rebuild": ("DDP's broadcast in forward, to rebuild its gradient buckets", ""),
    "ddp_bucket": ("DDP's gradient bucket", ": {}"),
    "ddp_hook": ("DDP's gradient bucket, in a communication hook", ": {}"),
    "ddp_used": ("DDP's map of the parameters that were used", ""),
    "join": ("join()'s own bookkeeping", ""),
    "batch_norm": ("SyncBatchNorm's batch statistics", " for module {}"),
    "batch_norm_gradients": ("SyncBatchNorm's gradient statistics", ""),
    "fsdp_start": ("FSDP's initial broadcast of parameters and buffers", ""),
    "fsdp_parameters": ("FSDP's all-gather of the parameters", " of module {}"),
    "fsdp_gradients": ("FSDP's reduction of the gradients", " of module {}"),
    "redistribute": ("DTensor's redistribute", " of {}"),
    "distribute": ("DTensor's distribute_tensor", ""),
    "pipeline": ("a message of torch's pipelining", ": {}"),
    "recomputed": ("a forward call that activation checkpointing repeats", ""),
    "gradient": ("the gradient", " of {}"),
    "entry": ("the dict entry", " {}"),
    "entries": ("the entries of a dict", ", in the order {}"),
}
_OCCASIONS = {
    "full_tensor": "full_tensor()",
    "state_dict": "state_dict()",
    "load_state_dict": "load_state_dict()",
    "summon": "summon_full_params()",
    "consolidate": "consolidate_state_dict()",
    "clip": "clip_grad_norm_()",
    "checkpoint_state": "the state_dict functions of torch.distributed.checkpoint",
    "save": "torch.distributed.checkpoint's save()",
    "load": "torch.distributed.checkpoint's load()",
}

DDP_FORWARD = (
    "DDP's forward pass communicates, so every rank must run it. To run the model on only some "
    "ranks, for validation say, call `model.module` in place of `model`."
)
_DDP = (
    "DDP communicates in forward and in backward, so every rank must run as many of each. Look for "
    "a `break`, a skipped `backward()`, or `no_sync()` on only some ranks. If the ranks have "
    "different numbers of batches, put the loop inside `with model.join():`."
)
_PAST_DDP = "To run the model on only some ranks, call `model.module`."
_DDP_START = (
    "Creating DDP communicates. Every rank must wrap a model with the same parameters and buffers, "
    "at the same point of the program."
)
_FSDP = (
    "FSDP communicates for each sharded module, in forward and in backward. Every rank must run "
    "the same modules in the same order, with the same number of batches and backward passes. If a "
    "module runs on only some ranks, as an expert does, shard only its parent, or run it on all."
)
_BATCH_NORM = (
    "In training mode, SyncBatchNorm communicates in forward and in backward, so every rank must "
    "run both, as many times. To run the model on only some ranks, call `model.eval()` first."
)
_DTENSOR = (
    "An operation on a DTensor can communicate. Every rank of its mesh must run it, on the same "
    "DTensor, with the same global shape, dtype and placements."
)
_FIXES = {
    **dict.fromkeys(["ddp_shapes", "ddp_start"], _DDP_START),
    **dict.fromkeys(["ddp_buffers", "ddp_rebuild"], f"{_DDP} {_PAST_DDP}"),
    **dict.fromkeys(["ddp_bucket", "ddp_hook", "ddp_used"], _DDP),
    **dict.fromkeys(["fsdp_parameters", "fsdp_gradients"], _FSDP),
    **dict.fromkeys(["batch_norm", "batch_norm_gradients"], _BATCH_NORM),
    **dict.fromkeys(["redistribute", "distribute"], _DTENSOR),
    "fsdp_start": "With `sync_module_states`, every rank must wrap the same modules in FSDP.",
    "join": "Every rank must enter `join()`, and run its forward passes inside it.",
    "pipeline": (
        "Every stage must call `step()` as many times, with the same schedule and number of "
        "microbatches. The shapes and dtypes between stages must stay as they were at the first step."
    ),
    "gradient": (
        "Go through the parameters in the same order on every rank. If a gradient is None on some "
        "ranks, all-reduce zeros in its place. Hooks run in the order of each rank's own graph, so "
        "all-reduce after `backward()` if the graphs differ."
    ),
    **dict.fromkeys(
        ["entry", "entries"],
        "A dict keeps the order in which it was filled, and that can differ between ranks. Give "
        "every rank the same keys, and go through them with `sorted()`.",
    ),
}
_OF_THE_PROGRAM = "gradient", "entry", "entries", "recomputed"


def _format_names(names: Sequence[str], most: int) -> str:
    if len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1} more"]
    return format_list(names)


def format_unused(names: Sequence[str], subject: str = "These parameters") -> str:
    return f"{subject} got no gradient in the last backward pass: {_format_names(names, 20)}."


def is_torchs(event: Event) -> bool:
    """Whether torch chose the call's buffer, so that advice about buffers is of no use."""
    return event.role not in ("", *_OF_THE_PROGRAM) or event.occasion in _OCCASIONS


def describe_purpose(event: Event) -> str:
    """ "DDP's gradient bucket: head.bias and head.weight". Empty if nothing is known."""
    purpose, parts = event.purpose, []
    if purpose and purpose.role:
        words, with_names = _WORDS[purpose.role]
        quote = repr if purpose.role in ("entry", "entries") else str
        names = _format_names(list(map(quote, purpose.names)), 6)
        parts.append(words + (with_names.format(names) if names else ""))
        if purpose.role.startswith("ddp") and purpose.number > 1:
            parts.append(f"for DDP model number {purpose.number}")
        if purpose.role == "fsdp_parameters" and event.phase == "backward":
            parts.append("in backward")
    if event.occasion in _OCCASIONS:
        parts.append(f"{'inside' if parts else 'a part of'} {_OCCASIONS[event.occasion]}")
    if event.occasion == "joined":
        shadow = "" if event.role == "join" else "as a shadow call of join(), "
        parts.append(f"{shadow}on a rank that has no more batches")
    if not parts and event._function and event.phase == "backward":
        parts.append(f"the backward pass of the call at {event._function.location}")
    return ", ".join(parts)


def fix_for_purpose(event: Event) -> str:
    if event.occasion == "evaluation":
        return DDP_FORWARD
    if event.occasion in _OCCASIONS:
        return (
            f"There is communication inside {_OCCASIONS[event.occasion]}, so every rank must make "
            "that call, with the same tensors in the same order. If only one rank needs the result, "
            "move the call out of the `if`, and leave only the use of the result inside."
        )
    return _FIXES.get(event.role, "")
