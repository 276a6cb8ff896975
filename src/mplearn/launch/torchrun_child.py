"""torchrun itself, but it stops its workers when its standard input closes.

That happens when the launching process lets go of the pipe, and also when it is killed outright.
"""

import os
import signal
import threading

from torch.distributed.run import main


def _stop_when_closed(leash: int) -> None:
    os.read(leash, 1)
    os.kill(os.getpid(), signal.SIGTERM)  # SIGKILL would orphan the workers


if __name__ == "__main__":
    leash = os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # the workers must not read from the leash
    threading.Thread(target=_stop_when_closed, args=(leash,), daemon=True).start()
    main()
