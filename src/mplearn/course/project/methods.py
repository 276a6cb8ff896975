"""Whether a script is written with what its milestone allows, uses the GPUs, and follows its flags."""

from collections.abc import Iterator

from mplearn.checking.report import Explanation, Finding
from mplearn.course.project.gauges import Readings
from mplearn.course.project.milestones import LaunchPlan
from mplearn.launch.result import Run
from mplearn.tracing import Event
from mplearn.wording import count

_FSDP, _DTENSOR, _PIPELINING = "FSDP", "DTensor", "`torch.distributed.pipelining`"
_DCP = "`torch.distributed.checkpoint`"
_BY_ROLE = {"ddp": "DDP", "fsdp": _FSDP, "redistribute": _DTENSOR, "pipeline": _PIPELINING}


def wrong_apis(
    run: Run, readings: Readings, launch: LaunchPlan, is_native: bool, saves: bool
) -> Iterator[Finding]:
    used = {api: event for events in run.trace for event in events if (api := _api_of(event))}
    if is_native:
        needs = {
            _FSDP: launch.dp > 1,
            _DTENSOR: launch.tp > 1,
            _PIPELINING: launch.pp > 1,
            _DCP: saves,
        }
        for api in (api for api in needs if needs[api] and api not in used):
            said, advice = f"never communicates through {api}.", "This milestone is about using it."
            yield Explanation("required_api_not_used", said, advice, "interface").at("method")
        return
    advice = "That does the job that this milestone asks of you. Its place is in milestone 7."
    found = [f"uses {api}, at {event.location}." for api, event in used.items()]
    found += [
        f"uses {name}." for name in readings.optimizers if name.startswith("torch.distributed")
    ]
    for said in found:
        yield Explanation("calls_finished_code", said, advice, "off_limits").at("method")


def ignored_flags(readings: Readings, launch: LaunchPlan, stream: float) -> Iterator[Finding]:
    """`stream` is the bytes of one microbatch's [tokens, hidden], before SP shards it."""
    sends = max(sum(event.kind == "send" for event in events) for events in readings.calls)
    if launch.pp > 1 and sends < launch.microbatches:
        said = f"no rank sends more than {count(sends, 'tensor')} in a step."
        advice = (
            f"Each of the {launch.microbatches} microbatches must go through the stages by itself."
        )
        yield Explanation("batch_not_microbatched", said, advice, "interface").at("method")
    if any(readings.tokens):  # which shows better whether the sequence is sharded
        return
    calls = {(event.kind, event.bytes) for events in readings.calls for event in events}
    is_plain = ("all_reduce", stream) in calls and ("all_gather", stream / launch.tp) not in calls
    if launch.sequence_parallel and is_plain:
        said = "the activations are all-reduced, and never all-gathered."
        advice = "With SP, each TP rank keeps only its own tokens between the blocks (lesson 10)."
        yield Explanation("sequence_not_sharded", said, advice, "interface").at("method")
    if launch.tp > 1 < launch.cp and ("reduce_scatter", stream * launch.cp) in calls:
        said = "the TP ranks exchange the activations of whole sequences."
        advice = "With CP, a rank runs only its own positions, whatever the other degrees are."
        yield Explanation("sequence_not_sharded", said, advice, "interface").at("method")


def unused_gpus(readings: Readings) -> Finding | None:
    on_gloo = [
        e for events in readings.calls for e in events if e.backend == "gloo" and e.bytes > 1000
    ]
    if not all(held["parameters"] for held in readings.held):
        said = "the model stays on the CPU, though each rank has a GPU."
    elif on_gloo:
        said = (
            f"the {on_gloo[0].kind} at {on_gloo[0].location} uses gloo, though each rank has a GPU."
        )
    else:
        return None
    advice = (
        "If `torch.cuda.is_available()`, use NCCL and the GPU with the number `LOCAL_RANK`. Otherwise "
        "use gloo and the CPU."
    )
    return Explanation("gpus_not_used", said, advice, "interface").at("devices")


def _api_of(event: Event) -> str | None:
    return (
        _DCP if event.occasion in ("save", "load") else _BY_ROLE.get(event.role.partition("_")[0])
    )
