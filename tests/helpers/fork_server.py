"""Runs the product in a fork for each request. `forks.py` starts this in a prelude, with the module loaded.

A request is four descriptors on standard input: the three streams, and a socket. The socket brings the arguments, and
takes the pid and then the exit status.
"""

import gc
import json
import os
import socket
import sys

import agentdoc_hooks as hooks

# What the product imports only when it needs it.
LAZY_IMPORTS = "argparse datetime difflib locale shutil subprocess tempfile unicodedata zlib".split()


def serve():
    """Serve until the test process has gone. It returns only in a fork, with the prelude that is to run there."""
    for name in LAZY_IMPORTS:
        __import__(name)
    hooks.secret_name_pattern()  # The slowest pattern to compile. `re` keeps it.
    hooks.secret_name_pattern.cache_clear()
    requests = socket.socket(fileno=os.dup(0))
    gc.freeze()  # Or each fork would copy the pages that the collector visits.
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        *streams, caller = descriptors
        with socket.socket(fileno=caller) as caller, caller.makefile("rb") as lines:
            request = json.loads(lines.readline())
            if not (pid := os.fork()):
                requests.close()
                return take_over(streams, **request)
            for stream in streams:
                os.close(stream)
            caller.sendall(b"%d\n" % pid)
            caller.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    sys.exit()


def take_over(streams, arguments, env, cwd, prelude):
    """Make this process what a new one would be."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    sys.argv[1:] = arguments
    return prelude


def leave(status):
    """End as Python would, but without taking the modules apart."""
    gc.collect()  # This closes the database.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
