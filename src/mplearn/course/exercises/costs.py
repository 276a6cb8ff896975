"""What the textbook methods cost each rank, from which the exercises' budgets are made."""

import math

from mplearn.checking import Budget
from mplearn.course.exercise import ELEMENT


def largest_share(size: int, ranks: int) -> int:
    return math.ceil(size / ranks)


def ring_all_reduce_bytes(elements: int, ranks: int) -> float:
    return 2 * (ranks - 1) * elements * ELEMENT / ranks


def all_gather_bytes(size: int, width: int, ranks: int) -> int:
    """Or a reduce-scatter's, of `size` rows of `width` elements, with uneven shards padded."""
    return (ranks - 1) * largest_share(size, ranks) * width * ELEMENT


def tp_budget(ranks: int, forward: int, backward: int, held: int) -> Budget:
    """All-reduces of so many elements each way, and so many elements held."""
    return Budget(
        forward_bytes=ring_all_reduce_bytes(forward, ranks),
        backward_bytes=ring_all_reduce_bytes(backward, ranks),
        parameter_bytes=held * ELEMENT,
    )
