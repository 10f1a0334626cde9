"""A client without the bridge, played by the test: it runs the installed launcher for each event."""

import contextlib
import json
import subprocess
import time
from pathlib import Path

import launcher_cache
from steady import unhurried


def wait_until(condition, seconds=30):
    end = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < end, "it did not come about"
        time.sleep(0.02)
    return found


def processes_of(box):
    """The pids of all that has this sandbox's HOME."""
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            found += [int(path.parent.name)] * (f"HOME={box.home}".encode() in path.read_bytes().split(b"\0"))
    return found


def doors(box):
    return sorted(box.cache.glob(".doors/*"))


class PlainClient:
    """`extra` is source to run after the module's own."""

    waits_for_the_work = True  # Also for that which the worker does after it has let the client go on.

    def __init__(self, box, shell=("sh",), extra=""):
        self.box, self.shell = box, shell
        self.process = subprocess.Popen(["sleep", "600"], env={})
        if not (box.claude / "hooks").exists():
            box.install()
        launcher_cache.provide(box, unhurried(box.real_limits), box.has_real_clock, extra)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def deliver(self, payload):
        env = {"CLAUDE_CODE_SESSION_ID": payload["session_id"], "CLAUDE_PID": str(self.process.pid)}
        time.sleep(self.box.start_seconds)
        entry = '"$@" 9>&2 2>/dev/null' if self.waits_for_the_work else '"$@" 2>/dev/null'
        launcher = [*self.shell, self.box.claude / "hooks/agentdoc_hooks.sh", "hook"]
        done = self.box.spawn(["sh", "-c", entry, "sh", *launcher], json.dumps(payload), env)
        assert done.returncode == 0
        return json.loads(done.out or "{}")

    def send(self, name, tool=None, **fields):
        reply = self.deliver(self.box.payload(name, tool, **fields))
        return {**reply.pop("hookSpecificOutput", {}), **reply}

    def worker(self):
        """Wait for this session's worker, and return its pid."""

        def pid():
            for door in self.box.cache.glob(f".doors/{self.box.session}-*"):
                with contextlib.suppress(OSError, ValueError):
                    return int((door / "pid").read_text())

        return wait_until(pid)
