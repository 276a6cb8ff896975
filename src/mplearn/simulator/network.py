"""Where the ranks' calls meet: match them, check that they agree, and work out their results."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch.distributed as dist
from torch import Tensor

from mplearn.errors import DeadlockError, RankError
from mplearn.simulator import delivery
from mplearn.simulator.buffers import RACE
from mplearn.simulator.call_streams import CallOnStream
from mplearn.simulator.creation import GroupCreations
from mplearn.simulator.mirroring import Mirror, ReadyToMirror
from mplearn.simulator.options import RunOptions
from mplearn.simulator.placement import GpuUse, shared_gpus
from mplearn.tracing.agreement import check_agreement
from mplearn.tracing.diagnosis import Wait, deadlock, wait_table
from mplearn.tracing.events import Event
from mplearn.tracing.hazard_kinds import GLOO
from mplearn.tracing.hazards import Hazard, HazardLog
from mplearn.tracing.history import Histories
from mplearn.tracing.matching import Matcher
from mplearn.tracing.ordering import OrderCheck
from mplearn.tracing.strides import check_strides
from mplearn.tracing.watches import Sighting
from mplearn.wording import paragraph

_STOPPED_UNEVENLY = (
    "mplearn stopped some ranks after a few optimizer steps, and other ranks still wait for them. "
    "This may be no mistake of the script. Let it run to its end, with --steps 0 (steps=0)."
)


@dataclass(eq=False)
class PendingCall:
    """One rank's part in a communication, from its start until the rank has waited for it."""

    event: Event
    payload: list[Tensor] = field(default_factory=list)  # `sent`, times PREMUL_SUM's factor
    sent: list[Tensor] = field(default_factory=list)  # the inputs as they were at the start
    inputs: list[Tensor] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)
    write_counts: list[int] = field(default_factory=list)
    group: dist.ProcessGroup | None = None
    on_stream: CallOnStream | None = None  # if the rank looks for races between streams
    result: Tensor | None = None
    source: int = -1  # for a receive, the sender's rank in the group
    matched: bool = False
    delivered: bool = False


class Leftovers(NamedTuple):
    """What a rank that has returned leaves to be judged beside the other ranks'."""

    unwaited: list[Event]
    gpus: list[GpuUse]
    overwritten: Sequence[Event] = ()  # the unwaited sends whose buffers have changed


@dataclass(frozen=True)
class TookShortcut(Sighting):
    """A measured rank has dropped its values, or has been stopped as well."""

    is_stopped: bool = False


class Network:
    def __init__(self, options: RunOptions) -> None:
        self.traces = Histories(options.cluster.world_size)
        self.matcher = Matcher()
        self.creations = GroupCreations(options.cluster, options.spawned)
        self._options = options
        self._monitors = [watch.monitor(len(self.traces)) for watch in options.watches]
        self._has_stopped_ranks = False
        self._mirror = Mirror(len(self.traces), options.mirroring)
        self._unmatched: dict[tuple[int, int], PendingCall] = {}
        self._order, self._stride_hazards = OrderCheck(as_asked=options.own_group), HazardLog()

    def post(self, call: PendingCall) -> list[PendingCall]:
        """Returns the calls that this one completes, with their results. Raises `MismatchError`."""
        for copy in self._mirror.copies_of(call.event):
            self._post(PendingCall(copy, call.payload))
        return self._post(call)

    def _post(self, call: PendingCall) -> list[PendingCall]:
        event = call.event
        is_traced = self._options.trace and event.kind != "new_group"
        if is_traced:
            self._keep(event)
        self._unmatched[event.rank, event.index] = call
        for monitor in self._monitors:
            monitor.posted(event)
        events = self.matcher.post(event)
        if events is None:
            return []
        check_agreement(events, self.traces)
        if is_traced:
            self._order.matched(events)
            for hazard in check_strides(events):
                self._stride_hazards.add(hazard)
        for monitor in self._monitors:
            monitor.matched(events)
        calls = [self._unmatched.pop((event.rank, event.index)) for event in events]
        if self._options.backend == "sim":  # a real backend moves the data itself
            for member, result in zip(calls, delivery.results(events, [c.payload for c in calls])):
                member.result = result
        if event.is_transfer:
            calls[1].source = event.group.index(events[0].rank)
        calls = [member for member in calls if member.event.rank not in self._mirror.ranks]
        if self._mirror.starts_at(event):
            for member in calls:
                member.source = self._mirror.ranks.stop  # the rank that stands in
        for member in calls:
            member.matched = True
        return calls

    def see(self, sighting: Sighting) -> None:
        if isinstance(sighting, TookShortcut):
            self._monitors.clear()  # they would judge by values that are not there
            self._has_stopped_ranks |= sighting.is_stopped
        if isinstance(sighting, ReadyToMirror):
            self._mirror.note(sighting)
        for monitor in self._monitors:
            monitor.seen(sighting)

    def may_explain(self, rank: int) -> bool:
        return any(monitor.may_explain(rank) for monitor in self._monitors)

    def explained(self, error: RankError) -> RankError:
        """The error of a rank that has raised, with the hazards that may have caused it."""
        causes = [cause for monitor in self._monitors for cause in monitor.explain(error.rank)]
        if error.exception and causes:
            texts = [f"A hazard may have caused this ({cause.kind}): {cause}" for cause in causes]
            error.args = ("\n\n".join([str(error), *texts]),)
        return error

    def check_incomplete_calls(self) -> None:
        """Raise `MismatchError` if the members that have reached a collective already differ."""
        for events in self.matcher.incomplete():
            # Uneven shards are compared by their place among all the members.
            if all(len(e.gives) <= 1 and len(e.takes) <= 1 for e in events):
                check_agreement(events, self.traces)

    def unmatched(self, rank: int, index: int) -> Event | None:
        call = self._unmatched.get((rank, index))
        return call.event if call else None

    def deadlock(self, events: Sequence[Event], returned: Collection[int]) -> DeadlockError:
        if self._has_stopped_ranks:
            return DeadlockError(paragraph(_STOPPED_UNEVENLY))
        waits = [Wait(event, self.matcher.missing(event)) for event in events]
        if not self._options.trace:
            summary = "The ranks are stuck. Run it with trace=True to see why."
            return DeadlockError(f"{summary}\n{wait_table(waits)}", tuple(waits))
        return deadlock(waits, set(returned) - {event.rank for event in events}, self.traces)

    def hazards(self, leftovers: Sequence[Leftovers]) -> Iterator[Hazard]:
        """Those that show only once every rank has returned."""
        if self._has_stopped_ranks or self._mirror.ranks:  # they had no time to wait for calls
            leftovers = [left._replace(unwaited=[]) for left in leftovers]
        if stuck := [event for event in self.matcher.unmatched() if not event.is_transfer]:
            oldest = {event.rank: event for event in reversed(stuck)}
            raise self.deadlock(list(oldest.values()), range(len(self.traces)))
        yield from shared_gpus([use for left in leftovers for use in left.gpus])
        overwritten = {event for left in leftovers for event in left.overwritten}
        for event in (event for left in leftovers for event in left.unwaited):
            if self.unmatched(event.rank, event.index):
                message = f"This {event.describe()} has no partner, and was never waited on."
                fix = "Give each send one receive, and wait on both."
                yield Hazard.at(event, "no_partner", message, "NCCL, which hangs", fix)
            elif not event.by_torch:  # DTensor only waits for results that someone uses
                message = f"This {event.describe()} was started and never waited on."
                fix = "Keep its handle, and call `.wait()` on it before you use the buffer."
                # NCCL keeps a send's buffer alive by itself, and Megatron-LM relies on that.
                is_race = event.kind != "send" or event in overwritten
                fails_on = RACE if is_race else "gloo, which can lose the message; NCCL passes"
                yield Hazard.at(
                    event, "never_waited", message, fails_on, fix, () if is_race else GLOO
                )
        yield from () if self._mirror.ranks else self.creations.hazards()
        for monitor in self._monitors:
            yield from monitor.hazards()

    def trace_hazards(self) -> list[Hazard]:
        """Those that need only the calls, and so are found on real backends too."""
        by_rank = sorted(self._stride_hazards, key=lambda hazard: hazard.ranks)
        return [*by_rank, *self._order.hazards()]

    def close(self) -> None:
        """Let go of the ranks' tensors and groups now, rather than at some later collection."""
        self._unmatched.clear()

    def _keep(self, event: Event) -> None:
        calls, recent = self.traces[event.rank], self._options.recent_calls
        if recent and len(calls) >= 2 * recent:
            self.traces.forget(keep=recent)
            self._order.catch_up()
        calls.append(event)
        self._order.posted(event)
