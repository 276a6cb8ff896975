"""Keep the ranks that torchrun has restarted from reading what the dead ones wrote.

torchrun keeps one store across restarts. A rank that starts early can read its dead peer's address
there, and fail. So each attempt works under a prefix of its own. TORCHELASTIC_RESTART_COUNT cannot
be that prefix: each node counts only the restarts that its own ranks caused.
"""

import os
import time
from datetime import timedelta

import torch.distributed as dist

from mplearn.errors import Error


def store_outlives_ranks() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def fresh_store(store: dist.Store, rank: int, world_size: int, timeout: timedelta) -> dist.Store:
    """A part of `store` that no earlier attempt has used. Every rank must call this.

    Rank 0 chooses it. Each other rank asks with a new ticket, so only a living rank 0 can answer.
    """
    if rank > 0:
        ticket = store.add("mplearn/tickets", 1)
        attempt = dist.PrefixStore(store.get(f"mplearn/answer/{ticket}").decode(), store)
        attempt.add("joined", 1)
        return attempt
    prefix = f"mplearn/attempt/{store.add('mplearn/attempts', 1)}"
    attempt, answered = dist.PrefixStore(prefix, store), 0
    deadline = time.monotonic() + timeout.total_seconds()
    while (joined := 1 + attempt.add("joined", 0)) < world_size:
        if time.monotonic() > deadline:
            raise Error(
                f"Only {joined} of {world_size} ranks started in {timeout.total_seconds():g} s. "
                "Look for an error in the other ranks' output."
            )
        tickets = store.add("mplearn/tickets", 0)
        for ticket in range(answered + 1, tickets + 1):
            store.set(f"mplearn/answer/{ticket}", prefix)
        answered = tickets
        time.sleep(0.01)
    return attempt
