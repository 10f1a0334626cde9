"""A program running in a pseudo-terminal."""

import contextlib
import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import time
from pathlib import Path

from screen import Screen


class Terminal:
    passed = 0  # How much of the output `text` leaves out.

    def __init__(self, box, argv, env=None, size=(24, 80)):
        self.master, self.slave = os.openpty()
        self.resize(*size)
        self.modes, self.output = termios.tcgetattr(self.slave), b""
        self.process = subprocess.Popen(
            argv,
            env={**box.env, "TERM": "xterm", **(env or {})},
            cwd=box.project,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
        self.size = rows, columns

    def type(self, keys):
        os.write(self.master, keys.encode())

    def read(self):
        if select.select([self.master], [], [], 0.01)[0]:
            self.output += os.read(self.master, 65536)

    def text(self):
        """All that has been drawn, without the escape sequences."""
        return re.sub(r"\x1b(?:\[[0-9;?<>=]*[a-zA-Z]|\(B)", "", self.output[self.passed :].decode("utf-8", "replace"))

    def wait_for(self, condition):
        end = time.monotonic() + 30
        while not (condition() if callable(condition) else condition in self.text()):
            assert time.monotonic() < end, "\n".join(self.rows())
            self.read()

    def rows(self):
        """What the screen shows now. After a resize, it is right once the program has drawn again."""
        return Screen(*self.size).after(self.output.decode("utf-8", "replace"))

    def wait_to_show(self, text):
        self.wait_for(lambda: any(text in row for row in self.rows()))

    def ends_restored(self):
        """Wait for the end, check that the terminal is as it was, and return the exit status."""
        self.wait_for(lambda: self.process.poll() is not None)
        self.read()
        assert termios.tcgetattr(self.slave) == self.modes
        assert self.output.count(b"\x1b[?1049h") == self.output.count(b"\x1b[?1049l")
        return self.process.returncode

    def peak(self):
        """Peak memory in MB. This and the methods below need Linux."""
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{self.process.pid}/status").read_text())[1]) / 1024

    def cpu_seconds(self):
        return int(Path(f"/proc/{self.process.pid}/schedstat").read_text().split()[0]) / 1e9

    def pipes(self):
        targets = []
        for path in Path(f"/proc/{self.process.pid}/fd").iterdir():
            with contextlib.suppress(OSError):  # It has just been closed.
                targets.append(os.readlink(path))
        return [target for target in targets if target.startswith("pipe:")]

    def children(self):
        found = []
        for path in Path("/proc").glob("[0-9]*/status"):
            with contextlib.suppress(OSError):  # It has just ended.
                if b"\nPPid:\t%d\n" % self.process.pid in path.read_bytes():
                    found.append(path.parent.name)
        return found
