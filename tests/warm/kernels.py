"""The kernels in which nbval runs the notebooks."""

import contextlib

from jupyter_client.manager import KernelManager

from mplearn.course.sockets import private_sockets


class NotebookKernel(KernelManager):
    """It shares no port and no history file with other kernels, and says why if it cannot start."""

    def __init__(self, **options):
        self._stack = contextlib.ExitStack()
        super().__init__(**options, **self._stack.enter_context(private_sockets()))

    def start_kernel(self, *, stderr, **options):
        stderr.close()  # nbval's is /dev/null. pytest shows its own if the notebook fails
        super().start_kernel(extra_arguments=["--HistoryManager.enabled=False"], **options)

    def shutdown_kernel(self, **options):
        with self._stack:
            super().shutdown_kernel(**options)
