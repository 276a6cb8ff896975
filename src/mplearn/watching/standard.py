"""The watches of an ordinary run."""

from mplearn.tracing.watches import Watch


def standard_watches() -> list[Watch]:
    watches: list[Watch] = []
    return watches
