"""Have the server run these arguments, and live and die with that fork. It must start quickly."""

import marshal
import os
import re
import signal
import socket
import sys

address, honoured, *given = sys.argv[1:]
flags, arguments = "", given
while arguments and re.fullmatch("-[uP]+", arguments[0]):
    flags, arguments = flags + arguments[0], arguments[1:]
if os.environ.get("PYTHONUNBUFFERED"):
    flags += "u"

# What only a Python that is starting can honour is left to the real one.
variables = [f"{name}={value}" for name, value in os.environ.items() if name.startswith("PYTHON")]
paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
asked = {*(v for v in variables if not v.startswith("PYTHONPATH=")), *filter(None, paths)}
if not arguments or re.fullmatch("-[^mc]*|-..+", arguments[0]) or asked - {*honoured.split("\n")}:
    os.execv(sys.executable, [sys.executable, *given])

numbers = [n for n in map(int, os.listdir("/proc/self/fd")) if os.path.exists(f"/proc/self/fd/{n}")]
server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
server.connect(address)
request = numbers, os.getcwd(), dict(os.environ), flags, arguments
socket.send_fds(server, [marshal.dumps(request)], numbers)
for number in numbers:  # so that a pipe ends when the fork closes it
    os.close(number)
pid = int(server.recv(32))
for passed_on in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
    signal.signal(passed_on, lambda number, _: os.kill(pid, number))
status = int(server.recv(32))
if status < 0:
    if -status != signal.SIGKILL:
        signal.signal(-status, signal.SIG_DFL)
    os.kill(os.getpid(), -status)
os._exit(status)
