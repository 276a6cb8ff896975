"""Fork a Python for each client. Its arguments: a listening socket, and the stand-in's path."""

import contextlib
import fcntl
import gc
import importlib
import io
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import types

# Nothing here may depend on the caller's environment as it is imported, unless `become` mends that.
PRELOADED = [
    "torch",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.nn",
    "torch.distributed.optim",
    "torch.distributed.pipelining",
    "torch.distributed.run",
    "torch.distributed.tensor",
    "numpy.random",
    "sklearn.datasets",
    "ipykernel.kernelapp",
    "matplotlib.backends.backend_agg",
    "matplotlib.figure",
    "rich.console",
    "typer",
]


def serve(listener):
    """Returns only in a fork, with what its client sent."""
    forks = {}  # by the descriptor that tells when it has ended: its process id and its client
    clients = {}  # those that still wait, and their forks' ids
    while True:
        ready, _, _ = select.select([0, listener, *clients, *forks], [], [])
        if 0 in ready:  # the tests have ended
            for pid, _ in forks.values():
                os.kill(pid, signal.SIGKILL)
            os._exit(0)
        for client in clients.keys() & ready:  # it was killed, so its fork is too
            os.kill(clients.pop(client), signal.SIGKILL)
        for ended in forks.keys() & ready:
            pid, client = forks.pop(ended)
            clients.pop(client, None)
            tell(client, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
            client.close()
            os.close(ended)
        if listener in ready:
            client, _ = listener.accept()
            request, descriptors, _, _ = socket.recv_fds(client, 1 << 20, 200)
            if request and (pid := os.fork()) == 0:
                for other in (listener, client, *(client for _, client in forks.values())):
                    other.close()
                for ended in forks:
                    os.close(ended)
                return descriptors, *marshal.loads(request)
            for descriptor in descriptors:
                os.close(descriptor)
            if request:
                forks[os.pidfd_open(pid)], clients[client] = (pid, client), pid
                tell(client, pid)


def tell(client, number):
    with contextlib.suppress(OSError):  # it may have been killed
        client.send(b"%d" % number)


def become(descriptors, numbers, folder, environment, flags):
    parked = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, 512) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(parked, numbers):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, (name, mode) in enumerate([("stdin", "r"), ("stdout", "w"), ("stderr", "w")]):
        errors = getattr(sys, name).errors
        raw = "u" in flags and mode == "w"
        stream = io.TextIOWrapper(
            open(number, f"{mode}b", buffering=0 if raw else -1, closefd=False),  # noqa: SIM115
            "utf-8",
            errors,
            line_buffering=name == "stderr",
            write_through=raw,
        )
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)
    sys.modules["torch"].seed()  # or every fork would draw the same numbers
    sys.modules["numpy.random"].seed()
    if "matplotlib" in sys.modules and (backend := environment.get("MPLBACKEND")):
        sys.modules["matplotlib"].rcParams["backend"] = backend


def run(flags, arguments):
    """As `python -m MODULE ...`, `python -c CODE ...` or `python SCRIPT ...` would."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    first, *rest = arguments
    if "P" not in flags:
        folders = {"-m": os.getcwd(), "-c": ""}
        sys.path.insert(0, folders.get(first, os.path.dirname(os.path.realpath(first))))
    sys.argv = [first, *rest[1:]] if first in ("-m", "-c") else arguments
    if first == "-m":
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        exec(compile(rest[0], "<string>", "exec"), vars(main))
    else:
        main.__file__ = os.path.abspath(first)
        with open(first, "rb") as script:
            code = compile(script.read(), main.__file__, "exec")
        exec(code, vars(main))


if __name__ == "__main__":
    listening, sys.executable = socket.socket(fileno=int(sys.argv[1])), sys.argv[2]
    gc.disable()  # imports make little garbage, and searching for it is a quarter of their time
    for module in PRELOADED:
        with contextlib.suppress(ModuleNotFoundError):  # a machine may have no Jupyter
            importlib.import_module(module)
    gc.freeze()  # or each fork's first collection would copy all of torch's objects
    gc.enable()
    *process, command = serve(listening)
    become(*process)
    run(process[-1], command)
