"""Commands and events through `main`, for a test that needs too many of them to start a process for each.

Use it only in a process that a sandbox has started, such as from a prelude.
"""

import contextlib
import json
import os
import sys
import tempfile

from agentdoc_hooks import main


@contextlib.contextmanager
def redirected(descriptor, data=b""):
    original = os.dup(descriptor)
    with tempfile.TemporaryFile() as file:
        file.write(data)
        file.seek(0)
        os.dup2(file.fileno(), descriptor)
        try:
            yield file
        finally:
            sys.stdout.flush()
            sys.stderr.flush()
            os.dup2(original, descriptor)
            os.close(original)


def contents(file):
    sys.stdout.flush()
    sys.stderr.flush()
    file.seek(0)
    return file.read().decode("utf-8", "replace")


def call(*arguments, stdin=b""):
    """Run a command, and return its standard output and its standard error."""
    with redirected(0, stdin), redirected(1) as out, redirected(2) as err:
        main(arguments)
        return contents(out), contents(err)


def deliver(payload):
    """Deliver one event, and return the reply with its `hookSpecificOutput` flattened into it."""
    out, _ = call("hook", stdin=json.dumps(payload).encode())
    reply = json.loads(out or "{}")
    return {**reply.pop("hookSpecificOutput", {}), **reply}
