"""Grade the order in which a pipeline's ranks took their steps and made their transfers."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from mplearn.checking import Finding
from mplearn.course.advice import Advice
from mplearn.tracing import Event
from mplearn.wording import count

ORDER, HELD = "predicted time", "microbatches held"
_RIGHT = "The values are right. "
_COSTS = {"F": 1, "BW": 2}


@dataclass
class ObservedOrder:
    """`rows[r]` is what member r did: "F", "BW" and its transfers, as they came."""

    members: tuple[int, ...]
    rows: list[list[str | Event]]
    microbatches: int
    batches_block: bool  # whether every batch of transfers was waited for at once

    @staticmethod
    def row(log: Sequence[tuple[str, int]], events: Sequence[Event]) -> list[str | Event]:
        entries: list[tuple[float, str | Event]] = [(calls - 0.5, kind) for kind, calls in log]
        entries += [(event.index, event) for event in events if event.is_transfer]
        return [entry for _, entry in sorted(entries, key=lambda pair: pair[0])]

    def steps(self, r: int) -> list[str]:
        return [entry for entry in self.rows[r] if isinstance(entry, str)]

    def held(self) -> list[int]:
        changes = ([1 if s == "F" else -1 for s in self.steps(r)] for r in range(len(self.rows)))
        return [max(itertools.accumulate(row, initial=0)) for row in changes]

    def miscounted(self) -> Finding | None:
        m = self.microbatches
        for r, rank in enumerate(self.members):
            steps, sends = Counter(self.steps(r)), Counter(self._peers(self.rows[r], "send"))
            neighbours = [n for n in (r - 1, r + 1) if 0 <= n < len(self.members)]
            if (steps["F"], steps["BW"]) != (m, m):
                evidence = (
                    f"rank {rank} runs its stage forward {count(steps['F'], 'time')} and backward "
                    f"{count(steps['BW'], 'time')}, for {m} microbatches."
                )
            elif sends != dict.fromkeys(neighbours, m):
                evidence = (
                    f"rank {rank} makes {count(sends.total(), 'send')}, not {m * len(neighbours)}."
                )
            else:
                continue
            advice = (
                "The values are right, but ranks can work at the same time only on different "
                "microbatches. Run each through the stage once, and send it on by itself."
            )
            return Finding(
                "wrong_order", ORDER, (rank,), evidence, advice, cause="batch_not_microbatched"
            )
        return None

    def makespan(self) -> int:
        """With F = 1 and BW = 2. A message takes no time, and can be had once it has been sent."""
        sent: dict[tuple[int, int], list[int]] = defaultdict(list)
        ends = [0] * len(self.rows)

        def advance(r: int) -> Iterator[bool]:
            received: Counter[int] = Counter()
            taken: Counter[str] = Counter()
            for _, together in itertools.groupby(self.rows[r], _batch):
                entries, needs, cost = list(together), [], 0
                for peer in self._peers(entries, "send"):
                    sent[r, peer].append(ends[r])
                for entry in entries:
                    if isinstance(entry, str):
                        needs.append((r - 1 if entry == "F" else r + 1, taken[entry]))
                        taken[entry] += 1
                        cost = _COSTS[entry]
                    for peer in self._peers([entry], "recv"):
                        if self.batches_block or getattr(entry, "blocking", False):
                            needs.append((peer, received[peer]))
                        received[peer] += 1
                yield True
                for peer, k in needs:
                    while 0 <= peer < len(ends) and len(sent[peer, r]) <= k:
                        yield False
                    ends[r] = max([ends[r], *sent[peer, r][k : k + 1]])
                ends[r] += cost
            yield True

        ranks = [advance(r) for r in range(len(self.rows))]
        while sum(next(rank, False) for rank in ranks):
            pass
        return max(ends)

    def too_slow(self, limit: int) -> Finding | None:
        if (makespan := self.makespan()) <= limit:
            return None
        rank, advice = next(self._delays())
        evidence = f"{makespan}, with F = 1 and BW = 2 (budget {limit})."
        return advice.on(Finding("wrong_order", ORDER, (rank,), evidence, ""))

    def too_many_held(self, limits: Sequence[int]) -> Finding | None:
        held = self.held()
        if not (over := [r for r, limit in enumerate(limits) if held[r] > limit]):
            return None
        r = over[0]
        evidence = f"rank {self.members[r]} holds {held[r]} at once (budget {limits[r]})."
        advice = (
            f"Its steps are {self._spelled(r)}. A microbatch is held from its forward to its "
            "backward, so the warm-up is too long. The steady phase begins with one more forward, "
            "and the last rank needs no warm-up at all."
        )
        ranks = tuple(self.members[r] for r in over)
        return Finding("too_much_memory", HELD, ranks, evidence, advice, cause="too_many_in_flight")

    def _delays(self) -> Iterator[tuple[int, Advice]]:
        """Likely reasons for a long makespan, the plainest first."""
        p = len(self.members)
        for r, rank in enumerate(self.members):
            taken: Counter[str] = Counter()
            sends: Counter[int] = Counter()
            for entry in self.rows[r]:
                sends.update(self._peers([entry], "send"))
                if not isinstance(entry, str):
                    continue
                for kind, peer, what in (
                    ("F", r + 1, "an activation"),
                    ("BW", r - 1, "a gradient"),
                ):
                    if 0 <= peer < p and sends[peer] < taken[kind]:
                        reason = (
                            f"But rank {rank} goes on to its next step with {what} still unsent, "
                            f"while rank {self.members[peer]} waits for it. Send each result as soon "
                            "as you have it. Each microbatch needs a backward of its own."
                        )
                        yield rank, Advice(_RIGHT + reason, cause="send_too_late")
                taken[entry] += 1
        for r, held in enumerate(self.held()):
            if held < min(p - r, self.microbatches):
                reason = (
                    f"But rank {self.members[r]} takes {self._spelled(r)}. It waits for a gradient "
                    "when it has not yet given work to all the ranks after it. Send more "
                    "microbatches forward first."
                )
                yield self.members[r], Advice(_RIGHT + reason, cause="warm_up_too_short")
        reason = (
            "But ranks wait longer than they need to. Receive each tensor just before the step that "
            "needs it, and not all at the start."
        )
        yield self.members[0], Advice(_RIGHT + reason)

    def _spelled(self, r: int) -> str:
        return " ".join(self.steps(r))

    def _peers(self, entries: Sequence[str | Event], kind: str) -> list[int]:
        events = [entry for entry in entries if isinstance(entry, Event) and entry.kind == kind]
        return [self.members.index(event.peer) for event in events if event.peer in self.members]


def _batch(entry: str | Event) -> object:
    """A key that only the transfers of one batch share."""
    return object() if isinstance(entry, str) or entry.batch is None else entry.batch
