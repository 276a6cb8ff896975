"""A process that leads a process group, and every process that it has started."""

import contextlib
import os
import signal
import time
from typing import NoReturn

import psutil  # type: ignore[import-untyped, unused-ignore]


class Family:
    def __init__(self, head: int) -> None:
        self.head = psutil.Process(head)
        self.members = {self.head}

    def count(self) -> set[psutil.Process]:
        """Descendants may leave the process group, and orphans stay in it, so look for both."""
        self.members = {process for process in self.members if process.is_running()}
        with contextlib.suppress(psutil.Error):
            self.members.update(self.head.children(recursive=True))
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getpgid(pid) == self.head.pid:
                    self.members.add(psutil.Process(pid))
        return self.members

    def signal_head(self, number: signal.Signals) -> None:
        with contextlib.suppress(psutil.Error):
            self.head.send_signal(number)

    def kill(self) -> None:
        killed: set[psutil.Process] = set()
        while living := self.count() - killed:  # again, for any that were started meanwhile
            with contextlib.suppress(OSError):
                os.killpg(self.head.pid, signal.SIGKILL)
            for process in living:
                with contextlib.suppress(psutil.Error):
                    process.kill()
            killed |= living


def await_the_end() -> NoReturn:
    """For a head that has nothing left to do. While it lives, what it started can be traced."""
    time.sleep(10)  # it is killed at once, unless its owner and the fork server have both died
    os._exit(1)
