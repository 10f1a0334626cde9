"""The product's worker, without a client."""

import contextlib
import json
import subprocess

WORKER = {"AGENTDOC_WORKER": "draws"}
NO_INOTIFY = "hooks.SYSTEM = hooks.SYSTEM._replace(has_inotify=False)"  # A prelude.


@contextlib.contextmanager
def worker(box, prelude=""):
    """Yield a function that sends a line, and returns the reply or None if the worker has gone."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(box.argv("hook", prelude=prelude), env={**box.env, **WORKER}, bufsize=0, **pipes) as process:

        def ask(message):
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write((message if isinstance(message, str) else json.dumps(message)).encode() + b"\n")
            return json.loads(process.stdout.readline() or "null")

        ask.process = process
        yield ask


@contextlib.contextmanager
def served_by_worker(box, prelude=""):
    """Have one worker take all of a sandbox's events while the block runs."""
    with worker(box, prelude) as ask:

        def send(name, tool=None, **fields):
            reply = ask(box.payload(name, tool, **fields))
            return {**reply.pop("hookSpecificOutput", {}), **reply}

        box.send = send
        try:
            yield ask.process
        finally:
            del box.send
