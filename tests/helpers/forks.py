"""Processes of the product that cost no start of Python, because a server that has the module loaded forks them."""

import atexit
import collections
import contextlib
import json
import os
import select
import selectors
import signal
import socket
import subprocess
import time

# A Python's forks all hash alike. Taking turns between two shows up whatever relies on the order of a set.
LEAST_SERVERS = 2
idle = collections.deque()
os.register_at_fork(after_in_child=idle.clear)


class Server:
    """A Python that runs `fork_server.py`. It takes one request at a time, and ends when this process does."""

    def __init__(self, argv, env):
        self.requests, theirs = socket.socketpair()
        with theirs:
            # Python sets its streams up for what they are at its start, so these must be like pipes.
            self.process = subprocess.Popen(argv, env=env, cwd="/", stdin=theirs, stdout=theirs, stderr=theirs)
        atexit.register(self.stop)

    def stop(self):
        self.requests.close()
        self.process.kill()
        self.process.wait()

    def run(self, request, stdin, timeout):
        """Return the exit status, the standard output and the standard error of one fork."""
        end = time.monotonic() + timeout
        with contextlib.ExitStack() as stack:
            (its_in, feed), (out, its_out), (err, its_err) = (pipe(stack) for _ in range(3))
            ours, theirs = map(stack.enter_context, socket.socketpair())
            with its_in, its_out, its_err, theirs:
                socket.send_fds(self.requests, [b"."], [each.fileno() for each in (its_in, its_out, its_err, theirs)])
            ours.settimeout(timeout)
            ours.sendall(json.dumps(request).encode() + b"\n")
            answers = stack.enter_context(ours.makefile("rb"))
            pid = int(answers.readline())
            try:
                outputs = communicate(feed, stdin, [out, err], end)
                return (int(answers.readline()), *outputs)
            except BaseException:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
                raise


def pipe(stack):
    return [stack.enter_context(open(end, mode, buffering=0)) for end, mode in zip(os.pipe(), ("rb", "wb"))]


def communicate(feed, data, sources, end):
    """Write data to one pipe, and return all that comes out of the others."""
    left, outputs = memoryview(data), {source: bytearray() for source in sources}
    with selectors.DefaultSelector() as selector:
        selector.register(feed, selectors.EVENT_WRITE)
        for source in sources:
            selector.register(source, selectors.EVENT_READ)
        while selector.get_map():
            if time.monotonic() > end:
                raise TimeoutError(f"the product did not end, and had printed {list(outputs.values())}")
            for key, _ in selector.select(1):
                if key.fileobj is feed:
                    try:
                        left = left[feed.write(left[: select.PIPE_BUF]) :]
                    except BrokenPipeError:
                        left = b""
                    is_open = bool(left)
                else:
                    chunk = key.fileobj.read(65536)
                    outputs[key.fileobj] += chunk
                    is_open = bool(chunk)
                if not is_open:
                    selector.unregister(key.fileobj)
                    key.fileobj.close()
    return map(bytes, outputs.values())


@contextlib.contextmanager
def server(argv, env):
    """Lend a server that is not at work, starting one if need be. After a failure it is not used again."""
    try:
        lent = idle.popleft() if len(idle) >= LEAST_SERVERS else Server(argv, env)
    except IndexError:  # Other threads were quicker.
        lent = Server(argv, env)
    yield lent
    idle.append(lent)
