"""On PYTHONPATH, stops every Python process from reaching beyond loopback, and logs each attempt."""

import glob
import os
import socket
import sys
import time

LOCAL = (None, "", "localhost", "127.0.0.1", "::1", "::ffff:127.0.0.1", socket.gethostname())


def note(line):
    with open(os.environ["LOOPBACK_LOG"], "a") as log:
        print(line, file=log)


def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in LOCAL:
        note(f"blocked {host}")
        raise OSError(f"{host} is not on this machine")


note(f"guarding {' '.join(sys.orig_argv)[:200]!r}")
sys.addaudithook(guard)

# As on a laptop with an NPU, whose device Ray takes for a TPU.
find_paths = glob.glob
glob.glob = lambda pathname, **rest: ["/dev/accel0"] if pathname == "/dev/accel*" else find_paths(pathname, **rest)

# As on a busy machine: the first dashboard agent takes far longer to start than a raylet would wait for it.
marker = os.environ.get("STALL_FIRST_AGENT")
if marker and any(word.endswith("dashboard/agent.py") for word in sys.orig_argv) and not os.path.exists(marker):
    os.mkdir(marker)
    time.sleep(200)
