"""Random ordinary days, with servers, late formatters, conflicts, sparse checkouts and a second work tree.

One default restore is to give the tree before the prompt with the person's work, and must never lose that work.
AGENTDOC_ORDINARY_DAYS sets the number of days, and AGENTDOC_RELEASE plays them with an earlier release.
"""

import contextlib
import itertools
import os
import random
import time

import pytest
from releases import release
from sandbox import LONG
from steady import SteadySandbox

DAYS = int(os.environ.get("AGENTDOC_ORDINARY_DAYS", 60 if LONG else 6))
RELEASE = os.environ.get("AGENTDOC_RELEASE")
CODE = "".join(f"value_{number} = compute({number})\n" for number in range(30))
HISTORY = """
git checkout -qb side; echo side | tee clash far/x; git commit -qam side
git checkout -q main; echo main > clash; git commit -qam main; git worktree add -q ../other
"""
STARTS = ["true", "true", "git merge side || true", "git sparse-checkout set src", "echo x > new; git add -N new"]


class Day:
    def __init__(self, box, seed):
        self.box = box
        self.random = random.Random(seed)
        self.numbers = itertools.count(1)
        self.lines = []  # The person's, each with its file.
        self.refs = []
        self.has_server = False
        box.commit({"src/a.py": CODE, "src/b.py": CODE, "src/old/c.py": CODE, "clash": "", "far/x": "", "notes": ""})
        box.shell(HISTORY)
        self.start = self.random.choice(STARTS)
        box.shell(self.start)
        if RELEASE:  # It knows nothing of the tests' clock.
            box.prelude = "hooks.OWN_WRITE_SECONDS = 0.6"
            box.wait = lambda _: time.sleep(0.8)

    def save(self):
        """The person adds a line at the end of a file, which the agent may be changing further up."""
        self.lines.append((self.random.choice(["notes", "src/a.py", "draft"]), f"mine_{next(self.numbers)}\n"))
        time.sleep(0.03)
        self.append(*self.lines[-1])
        time.sleep(0.03)

    def append(self, name, line):
        with open(self.box.project / name, "a") as file:
            file.write(line)

    def edit(self):
        name = self.random.choice(["src/a.py", "src/b.py"])
        number = next(self.numbers) % 20
        if f"value_{number} =" in self.box.read(name):
            self.box.tool_edit(name, f"value_{number} =", f"agent_{number}  = 'x' +")
        return name

    def format_late(self):
        name = self.edit()
        script = f"sed -i 's/  =/ =/; s/x/y/' {name}"
        self.box.tool_script(script, after=3, command=self.random.choice(["pytest && ruff format", "make check fmt"]))

    def tidy_late(self):
        self.box.tool_script("rm -rf src/old", after=3, command="npm run tidy")

    def loop(self):
        self.box.tool_script("sed -i 1s/^/#/ src/b.py", command='for f in $(./list); do sed -i 1s/^/#/ "$f"; done')

    def serve(self):
        self.box.start_server()
        self.has_server = True

    def commit(self):
        self.box.tool_bash("echo both > clash; git add clash src/b.py; git commit -qm agent")

    def run_tests(self):
        """Meanwhile the person works, here or in the other work tree."""
        call = self.box.begin("Bash", {"command": self.random.choice(["npm test", "git fetch; npm test"])})
        self.box.wait(3)
        if self.random.random() < 0.5:
            self.refs.append(f"idea{next(self.numbers)}")
            self.box.shell(f"git -C ../other branch {self.refs[-1]}")
        else:
            self.save()
        call.end()

    def status(self):
        return self.box.shell("git rev-parse HEAD; git ls-files --stage -v; git status | grep -i merg || true")

    def play(self):
        """Say whether a restore was exact."""
        box = self.box
        before, status = box.picture(), self.status()
        box.prompt()
        steps = [self.edit, self.format_late, self.tidy_late, self.loop, self.serve, self.commit, self.run_tests]
        for step in [self.edit, *self.random.sample([*steps, self.save], 5)]:
            print(step.__name__)
            step()
        box.send("Stop", background_tasks=[{"id": "b1"}] * self.has_server)
        self.save()
        print(self.start, box.restore(status=None))
        for name, line in self.lines:
            text, mode = before.get(name, (b"", "0o100644"))
            before[name] = text + line.encode(), mode
        texts = b"".join(text for text, _ in box.picture().values() if isinstance(text, bytes)).decode()
        self.has_lost = not all(line in texts for _, line in self.lines)
        self.has_lost |= not set(self.refs) <= set(box.git("branch").split())
        return (box.picture(), self.status()) == (before, status)


@pytest.mark.parametrize("first", range(0, DAYS, 20))
def test_nearly_every_day_comes_back_exactly_and_none_loses_the_persons_work(tmp_path, bytecode, first):
    inexact, lost = [], []
    for seed in range(first, min(first + 20, DAYS)):
        box = SteadySandbox(tmp_path / str(seed) / "box", bytecode)
        print("day", seed)
        with release(box, RELEASE) if RELEASE else contextlib.nullcontext():
            day = Day(box, seed)
            inexact += [] if day.play() else [seed]
        lost += [seed] if day.has_lost else []
        assert box.errors() == ""
    assert not lost and len(inexact) <= 1, f"inexact: {inexact}; lost: {lost}"
