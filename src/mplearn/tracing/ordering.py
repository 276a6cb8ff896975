"""Find what would go wrong in NCCL's order of doing things, while the calls come in.

gloo makes progress on all of a rank's outstanding calls at once, and honours tags. NCCL matches
calls by their order alone, and runs them in queues (`queues.py`).
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from mplearn.tracing.diagnosis import (
    calls_on_cycle,
    find_cycle,
    format_cycle,
    summarize_waits,
    wait_table,
)
from mplearn.tracing.events import Event, GroupKey
from mplearn.tracing.hang_fixes import fix_for_order
from mplearn.tracing.hang_summary import EARLIER_CALLS
from mplearn.tracing.hazards import Hazard, HazardLog
from mplearn.tracing.matching import Matcher
from mplearn.tracing.queues import IsBound, QueuedCall, QueueReplay
from mplearn.wording import format_group, format_ranks

_OR_BIND = "Or pass `device_id=` to init_process_group."
_EITHER_WAY: Sequence[IsBound] = (lambda event: False, lambda event: True)


class OrderCheck:
    """It notes calls as they come, and examines them at each `catch_up` and at the end.

    as_asked: the program chose its own backends, and is judged by those. Otherwise it must work on
        both backends, with and without `device_id=`.
    """

    def __init__(self, as_asked: bool) -> None:
        self._as_asked = as_asked
        self._on_nccl = _AsOnNccl([lambda event: event.bound] if as_asked else _EITHER_WAY)
        self._on_gloo = _AsOnNccl(_EITHER_WAY)
        # The calls to examine, by rank and index, and whether gloo carries each.
        self._noted: dict[tuple[int, int], tuple[Event, bool]] = {}
        self._noted_before = 0  # how many of them the last `catch_up` left
        self._earlier: defaultdict[int, tuple[Event, ...]] = defaultdict(tuple)

    def posted(self, event: Event) -> None:
        self._noted[event.rank, event.index] = event, self._as_asked and event.backend == "gloo"

    def matched(self, events: Sequence[Event]) -> None:
        """Partners stay together: on gloo if one is, unless another has been examined already."""
        on_gloo = [event.backend == "gloo" for event in events]
        if self._as_asked and any(on_gloo) and not all(on_gloo):
            waiting = [event for event in events if (event.rank, event.index) in self._noted]
            may_move = all(event in waiting or event.backend == "gloo" for event in events)
            self._noted.update({(e.rank, e.index): (e, may_move) for e in waiting})

    def catch_up(self) -> None:
        """The calls since the last time are left for the next, so that their partners can come."""
        self._examine(self._noted_before)
        self._noted_before = len(self._noted)
        for replay in (*self._on_nccl.replays, *self._on_gloo.replays):
            replay.forget_unreachable()

    def hazards(self) -> Iterator[Hazard]:
        """Once every rank has returned."""
        if self._earlier or not _are_in_order([event for event, _ in self._noted.values()]):
            self._examine(len(self._noted))
        yield from self._on_nccl.hazards()
        yield from (replace(hazard, asked="gloo") for hazard in self._on_gloo.hazards())

    def _examine(self, calls: int) -> None:
        for key in list(self._noted)[:calls]:
            event, on_gloo = self._noted.pop(key)
            earlier = self._earlier[event.rank]
            (self._on_gloo if on_gloo else self._on_nccl).add(event, earlier)
            self._earlier[event.rank] = (*earlier, event)[-EARLIER_CALLS:]


def _are_in_order(events: Sequence[Event]) -> bool:
    """Collectives that block, or that share one group, have just run in NCCL's order."""
    if any(event.is_transfer for event in events):
        return False
    return all(event.blocking for event in events) or len({e.group_key for e in events}) == 1


class _AsOnNccl:
    """The calls that one backend carries. `setups` are the ways in which groups may be bound."""

    def __init__(self, setups: Sequence[IsBound]) -> None:
        self.replays = [QueueReplay(is_bound) for is_bound in setups]
        self._is_bound = setups[0]
        self._groups: dict[GroupKey, int] = {}
        self._turns: Counter[tuple[int, int]] = Counter()  # by group and rank
        self._matcher = Matcher(honour_tags=False)
        self._openers: defaultdict[int, dict[int, Event]] = defaultdict(dict)
        self._any_source, self._mispaired = HazardLog(), HazardLog()

    def add(self, event: Event, earlier: tuple[Event, ...]) -> None:
        group = self._groups.setdefault(event.group_key, len(self._groups))
        meeting: Hashable
        if event.is_transfer:
            first = self._pair(event)
            meeting = first.rank, first.index
        else:
            meeting = "collective", group, self._turns[group, event.rank]
            self._turns[group, event.rank] += 1
        if (event.batch is not None or not event.is_transfer) and not self._is_bound(event):
            self._openers[group].setdefault(event.rank, event)
        call = QueuedCall(event, group, meeting, earlier)
        for replay in self.replays:
            replay.add(call)

    def hazards(self) -> Iterator[Hazard]:
        if cycle := next(filter(None, map(_queue_cycle, self.replays)), None):
            yield cycle
        yield from sorted(self._any_source or self._mispaired, key=lambda hazard: hazard.ranks)
        batches = [h for calls in self._openers.values() for h in _early_batches(calls)]
        yield from sorted(batches, key=lambda hazard: hazard.ranks)

    def _pair(self, event: Event) -> Event:
        """Pair sends with receives by order alone. Returns the one of the pair that came first."""
        if event.peer is None:
            message = "This receive does not name its source rank."
            fails_on = "NCCL, which raises an error"
            self._any_source.add(Hazard.at(event, "any_source", message, fails_on, "Pass `src=`."))
        if not (pair := self._matcher.post(event)):
            return event
        send, recv = pair
        if hazard := _pairing_hazard(send, recv, self._is_bound):
            self._mispaired.add(hazard)
        return recv if event is send else send


def _queue_cycle(replay: QueueReplay) -> Hazard | None:
    stuck = replay.stuck()
    waits = [wait for wait, _ in stuck]
    if not (cycle := find_cycle(waits)):
        return None
    calls = calls_on_cycle(waits, cycle)
    message = (
        "NCCL may run each rank's calls one at a time, in the order in which the rank "
        f"started them. These calls then wait for one another.\n{wait_table(waits)}\n"
        f"Wait cycle: {format_cycle(cycle)}"
    )
    fails_on = "NCCL, which can hang; gloo passes"
    earlier = {call.event.rank: call.earlier for _, call in stuck}
    histories = [earlier.get(rank, ()) for rank in range(max(earlier) + 1)]
    return replace(
        Hazard.at(calls[0], "ordering", message, fails_on, fix_for_order(calls)),
        ranks=tuple(wait.event.rank for wait in waits),
        _hang=summarize_waits("NCCL can hang here", waits, histories, (), cycle),
    )


def _pairing_hazard(send: Event, recv: Event, is_bound: IsBound) -> Hazard | None:
    if send.tag != recv.tag:
        return Hazard.at(
            recv,
            "tags",
            f"NCCL ignores tags, so it would swap these messages. This receive asks for tag "
            f"{recv.tag}, but it would get the message that {send.location} sends with "
            f"tag {send.tag}.",
            "NCCL, with wrong numbers or a hang; gloo passes",
            "Remove the tags, and receive the messages in the order in which they are sent.",
        )
    if (send.batch is None) == (recv.batch is None) or is_bound(send):
        return None
    batched, alone = (send, recv) if recv.batch is None else (recv, send)
    return Hazard.at(
        alone,
        "half_batched",
        f"This {alone.call} is not batched, but the matching call on rank {batched.rank} "
        f"({batched.location}) is.",
        "NCCL without `device_id=`, where the two calls use different communicators and "
        "hang; gloo passes",
        f"Use dist.batch_isend_irecv on both ends or on neither. {_OR_BIND}",
    )


def _early_batches(first_calls: dict[int, Event]) -> Iterator[Hazard]:
    """NCCL connects an unbound group at its first collective or batch, which takes every member."""
    name, group = next(iter(first_calls.values())).group_key
    batches = [event for event in first_calls.values() if event.batch is not None]
    absent = set(group) - {event.rank for event in batches}
    for event in batches if absent else ():
        yield Hazard.at(
            event,
            "early_batch",
            f"This batch of P2P calls is the first call on {format_group(group, name)}, "
            f"and it leaves out {format_ranks(absent)}.",
            "NCCL without `device_id=`, where the result is undefined; gloo passes",
            "Before it, run one collective on the whole group, such as dist.barrier(group). "
            + _OR_BIND,
        )
