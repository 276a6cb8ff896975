"""Find in a finished trace what would go wrong in NCCL's order of doing things.

gloo makes progress on all of a rank's outstanding calls at once. NCCL runs the calls of one
communicator one after another, and a large send waits for its receive.

A group that is bound with `device_id=` has one communicator. Any other group has one for its
collectives and batches, and one more for each pair of ranks that use unbatched P2P. It makes each
communicator at the first call that needs it, and that call holds the rank until its partners come.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from mplearn.tracing.diagnosis import (
    Histories,
    Wait,
    calls_on_cycle,
    find_cycle,
    format_cycle,
    summarize_waits,
    wait_table,
)
from mplearn.tracing.events import Event, GroupKey
from mplearn.tracing.hang_fixes import fix_for_order
from mplearn.tracing.hazards import Hazard, merge
from mplearn.tracing.matching import Matcher
from mplearn.tracing.strides import stride_hazards
from mplearn.wording import format_group, format_ranks

IsBound = Callable[[Event], bool]

_OR_BIND = "Or pass `device_id=` to init_process_group."


def all_hazards(found: Iterable[Hazard], traces: Histories, as_asked: bool) -> list[Hazard]:
    """A run's hazards: those `found` while it ran, and those that its trace shows.

    as_asked: the program chose its own backends, and is judged by those. Otherwise it must work on
        both backends, with and without `device_id=`.
    """
    found = [*found, *stride_hazards(traces)]
    if not as_asked:
        return merge(replace(h, asked=None) for h in [*found, *ordering_hazards(traces)])
    on_nccl, on_gloo = _by_backend(traces)
    return merge(
        [
            *found,
            *ordering_hazards(on_nccl, [lambda event: event.bound], traces),
            *(replace(h, asked="gloo") for h in ordering_hazards(on_gloo, histories=traces)),
        ]
    )


def ordering_hazards(
    traces: Histories,
    setups: Sequence[IsBound] = (lambda event: False, lambda event: True),
    histories: Histories = (),
) -> Iterator[Hazard]:
    """`histories` is the whole trace, if `traces` holds only some of its calls."""
    events = [event for events in traces for event in events]
    in_order = all(event.blocking for event in events) or len({e.group_key for e in events}) == 1
    if in_order and not any(event.is_transfer for event in events):
        return  # such collectives have just run in NCCL's order: one group has only one order
    if _stuck(map(_one_at_a_time, traces)):  # most programs pass even this, the strictest order
        cycles = (_queue_cycle(traces, is_bound, histories or traces) for is_bound in setups)
        yield from itertools.islice(filter(None, cycles), 1)
    yield from _pairing_hazards(traces, setups[0])
    yield from _early_batches(traces, setups[0])


def _by_backend(traces: Histories) -> tuple[Histories, Histories]:
    """The calls that NCCL would carry, and those that gloo would. Partners stay together."""
    events = list(itertools.chain.from_iterable(traces))
    on_gloo = {(event.rank, event.index) for event in events if event.backend == "gloo"}
    if 0 < len(on_gloo) < len(events):
        for partners in filter(None, map(Matcher().post, events)):
            if any(event.backend == "gloo" for event in partners):
                on_gloo.update((event.rank, event.index) for event in partners)
    return (
        [[e for e in events if (e.rank, e.index) not in on_gloo] for events in traces],
        [[e for e in events if (e.rank, e.index) in on_gloo] for events in traces],
    )


def queued_steps(events: Iterable[Event]) -> Iterator[list[Event]]:
    """A rank's calls as NCCL queues them: one by one, but a batch's P2P calls together."""
    for batch, run in itertools.groupby(events, lambda event: event.batch):
        step = list(run)
        yield from ([event] for event in step) if batch is None else [step]


@dataclass(eq=False, slots=True)
class _Launch:
    """One call or batch. It starts when the rank's earlier ones in its `queues` have finished."""

    events: list[Event]  # those that have not finished
    queues: tuple[Hashable, ...] = ()
    holds_rank: bool = True  # no later call can start until this one has finished
    started: bool = False


def _one_at_a_time(events: Iterable[Event]) -> Iterator[_Launch]:
    return map(_Launch, queued_steps(events))


def _by_communicator(events: Iterable[Event], is_bound: IsBound) -> Iterator[_Launch]:
    made: set[Hashable] = set()
    for step in queued_steps(events):
        event, bound = step[0], is_bound(step[0])
        has_own = event.is_transfer and event.batch is None and not bound
        communicator = event.group_key, event.peer if has_own else "all"
        # NCCL does not promise that two collectives can run at once, even on different groups.
        queues = (communicator,) if event.is_transfer else (communicator, "collectives")
        yield _Launch(step, queues, event.blocking or not (bound or communicator in made))
        made.add(communicator)


def _stuck(launches_by_rank: Iterable[Iterator[_Launch]]) -> tuple[Wait, ...]:
    """Run every launch that can run. Returns each rank's first call that never finishes."""
    to_come = list(launches_by_rank)
    unfinished: list[dict[_Launch, None]] = [{} for _ in to_come]  # in the order of issue
    queues: defaultdict[tuple[int, Hashable], deque[_Launch]] = defaultdict(deque)
    running: dict[tuple[int, int], _Launch] = {}
    matcher = Matcher(honour_tags=False)
    free, candidates = deque(range(len(to_come))), deque[_Launch]()

    def finish(event: Event) -> None:
        launch, rank = running.pop((event.rank, event.index)), event.rank
        launch.events = [other for other in launch.events if other is not event]
        if not launch.events:
            del unfinished[rank][launch]
            for name in launch.queues:
                queues[rank, name].popleft()
                candidates.extend(itertools.islice(queues[rank, name], 1))
            if launch.holds_rank:
                free.append(rank)

    while free or candidates:
        if not candidates:
            rank = free.popleft()
            for launch in to_come[rank]:
                unfinished[rank][launch] = None
                for name in launch.queues:
                    queues[rank, name].append(launch)
                candidates.append(launch)
                if launch.holds_rank:
                    break
        elif not (launch := candidates.popleft()).started:
            rank = launch.events[0].rank
            launch.started = all(queues[rank, name][0] is launch for name in launch.queues)
            for event in launch.events if launch.started else ():
                running[rank, event.index] = launch
                for done in matcher.post(event) or ():
                    finish(done)
    firsts = [next(iter(launches)).events[0] for launches in unfinished if launches]
    return tuple(Wait(event, matcher.missing(event)) for event in firsts)


def _queue_cycle(traces: Histories, is_bound: IsBound, histories: Histories) -> Hazard | None:
    waits = _stuck(_by_communicator(events, is_bound) for events in traces)
    if not (cycle := find_cycle(waits)):
        return None
    calls = calls_on_cycle(waits, cycle)
    message = (
        "NCCL may run each rank's calls one at a time, in the order in which the rank "
        f"started them. These calls then wait for one another.\n{wait_table(waits)}\n"
        f"Wait cycle: {format_cycle(cycle)}"
    )
    fails_on = "NCCL, which can hang; gloo passes"
    return replace(
        Hazard.at(calls[0], "ordering", message, fails_on, fix_for_order(calls)),
        ranks=tuple(wait.event.rank for wait in waits),
        _hang=summarize_waits("NCCL can hang here", waits, histories, (), cycle),
    )


def _pairing_hazards(traces: Histories, is_bound: IsBound) -> Iterator[Hazard]:
    """Pair sends with receives as NCCL does, by order alone, and see what that changes."""
    matcher = Matcher(honour_tags=False)
    transfers = [event for events in traces for event in events if event.is_transfer]
    if anonymous := [event for event in transfers if event.peer is None]:
        for event in anonymous:
            message = "This receive does not name its source rank."
            yield Hazard.at(
                event, "any_source", message, "NCCL, which raises an error", "Pass `src=`."
            )
        return
    for send, recv in filter(None, map(matcher.post, transfers)):
        if send.tag != recv.tag:
            yield Hazard.at(
                recv,
                "tags",
                f"NCCL ignores tags, so it would swap these messages. This receive asks for tag "
                f"{recv.tag}, but it would get the message that {send.location} sends with "
                f"tag {send.tag}.",
                "NCCL, with wrong numbers or a hang; gloo passes",
                "Remove the tags, and receive the messages in the order in which they are sent.",
            )
        elif (send.batch is None) != (recv.batch is None) and not is_bound(send):
            batched, alone = (send, recv) if recv.batch is None else (recv, send)
            yield Hazard.at(
                alone,
                "half_batched",
                f"This {alone.call} is not batched, but the matching call on rank {batched.rank} "
                f"({batched.location}) is.",
                "NCCL without `device_id=`, where the two calls use different communicators and "
                "hang; gloo passes",
                f"Use dist.batch_isend_irecv on both ends or on neither. {_OR_BIND}",
            )


def _early_batches(traces: Histories, is_bound: IsBound) -> Iterator[Hazard]:
    """NCCL connects an unbound group at its first collective or batch, which takes every member."""
    openers: defaultdict[GroupKey, dict[int, Event]] = defaultdict(dict)
    for event in itertools.chain.from_iterable(traces):
        if (event.batch is not None or not event.is_transfer) and not is_bound(event):
            openers[event.group_key].setdefault(event.rank, event)
    for (name, group), first_calls in openers.items():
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
