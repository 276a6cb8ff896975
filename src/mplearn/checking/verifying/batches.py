"""Whether the ranks together trained on the samples that one rank did. It only explains a failure."""

from collections.abc import Sequence
from dataclasses import dataclass

from mplearn.checking.report import Explanation
from mplearn.checking.verifying.records import StepTaken
from mplearn.checking.verifying.verdict import NOT_COMPARABLE
from mplearn.wording import count, format_ranks

_SAME_DATA = (
    "Make one global batch from one seed, and give each data-parallel rank its part of it, as "
    "`DistributedSampler` does."
)


@dataclass
class GlobalBatch:
    whole: list[bytes]  # the reference's samples
    shards: dict[frozenset[bytes], list[int]]  # the ranks that read each distinct batch
    samples: int  # in those batches together
    step: int

    @classmethod
    def of(cls, reference: StepTaken, ranks: Sequence[StepTaken]) -> "GlobalBatch | None":
        """None unless their samples can be compared: CP shards each, and padding changes them."""
        readers = [step for step in ranks if step.batches]
        arrays = [batch for step in (reference, *readers) for batch in step.batches]
        if (
            not reference.batches
            or not readers
            or len({(x.shape[1:], x.dtype) for x in arrays}) > 1
        ):
            return None
        shards: dict[frozenset[bytes], list[int]] = {}
        samples = 0
        for step in readers:
            rows = _rows(step)
            samples += 0 if frozenset(rows) in shards else len(rows)
            shards.setdefault(frozenset(rows), []).append(step.rank)
        return cls(_rows(reference), shards, samples, reference.number)

    @property
    def ranks(self) -> list[int]:
        return sorted(rank for ranks in self.shards.values() for rank in ranks)

    def difference(self) -> Explanation | None:
        whole, read = set(self.whole), set().union(*self.shards)
        size = len(self.whole)
        is_multiple = self.step == 1 and self.samples == size * len(self.shards)
        if read >= whole and 0 < self.samples - size < len(self.shards) and not is_multiple:
            said = f"the ranks train on {count(self.samples, 'sample')}, and one rank on {size}."
            advice = (
                "`DistributedSampler` repeats samples, so that every rank has the same number. That "
                "is often accepted. For this check, use a data set that the ranks divide."
            )
            return Explanation("batch_padded", said, advice, "different_data")
        if read == whole:
            return None
        if read < whole:
            said = (
                f"no rank trains on {len(whole - read)} of the {size} samples that one rank does."
            )
            if len(self.shards) == 1 and len(self.ranks) > 1:
                said += f" The batch is the same on {format_ranks(self.ranks)}."
                return Explanation("data_not_sharded", said, _SAME_DATA, "different_data")
            if len(whole - read) < len(self.shards) and self.samples == len(read):
                advice = f"{len(self.shards)} shards of equal size leave a remainder of {size}."
                advice += " Use a global batch that they divide, or shards of unequal size."
                return Explanation("remainder_dropped", said, advice, "different_data")
            if self.samples > len(read) or max(map(len, self.shards.values())) > 1:
                advice = (
                    "Choose a rank's shard by its data-parallel rank, and not by its local rank."
                )
                return Explanation(
                    "samples_left_out", said, f"{_SAME_DATA} {advice}", "different_data"
                )
        if self.samples != size:
            said = (
                f"the global batch has {count(self.samples, 'sample')} here "
                f"({count(len(self.shards), 'different batch').replace('chs', 'ches')}), "
                f"and {size} on one rank."
            )
            advice = (
                f"Give the one-rank run the same global batch, of {self.samples}. Its own arguments "
                f'go in --reference, as in --reference "--batch-size {self.samples}".'
            )
            return Explanation("other_global_batch", said, advice, NOT_COMPARABLE)
        said = f"{len(read - whole)} of the {size} samples are not those that one rank trains on."
        advice = (
            f"{_SAME_DATA} If each rank draws or augments its own samples on purpose, the script may "
            "be right, but it needs fixed data to be compared."
        )
        return Explanation("other_samples", said, advice, "different_data")


def _rows(step: StepTaken) -> list[bytes]:
    return [row.tobytes() for batch in step.batches for row in batch]
