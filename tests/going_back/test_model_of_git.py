"""Random prompts among a person's saves, commits and database rows. No restore loses any of those.

A failure prints the day's story.
"""

import contextlib
import itertools
import os
import random
import sqlite3
import time

import pytest
from sandbox import LONG

AGENTS_COMMANDS = [
    "echo agent {n} >> shared; git commit -qam 'agent {n}'",
    "echo agent {n} > made{n}; git add -A",
    "git add -A; git commit -qm 'agent {n}'",
    "git checkout -qb agent{n}; git commit -q --allow-empty -m 'agent {n}'",
    "echo agent {n} >> shared",
    "git tag tag{n}",
    "git reset -q",
    "git stash -q && git stash pop -q",
]
WRECKS = ["git reset -q --hard HEAD~1", "git clean -qfdx", "git stash -qu; git stash clear", "rm -f dev.db* own*"]


class Day:
    def __init__(self, box, seed):
        self.box = box
        self.random = random.Random(seed)
        self.numbers = itertools.count()
        self.lines = []  # The person's,
        self.commits = []
        self.rows = []
        box.commit({"shared": "start\n", ".gitignore": "dev.db*\n"})
        box.commit({"shared": "start\nsecond\n"})

    def save(self):
        self.lines.append(f"person {next(self.numbers)}\n")
        with open(self.box.project / self.random.choice(["shared", "own1", "own2"]), "a") as file:
            file.write(self.lines[-1])

    def commit(self):
        self.save()
        self.commits.append(self.box.shell("git add -A; git commit -qm person; git rev-parse HEAD").strip())

    def database(self):
        return contextlib.closing(sqlite3.connect(self.box.project / "dev.db", isolation_level=None))

    def add_row(self):
        self.rows.append(next(self.numbers))
        with self.database() as database:
            database.executescript("PRAGMA journal_mode = WAL; CREATE TABLE IF NOT EXISTS item (number INT)")
            database.execute("INSERT INTO item VALUES (?)", self.rows[-1:])

    def person(self):
        time.sleep(0.03)
        move = self.random.choice([self.save, self.save, self.commit, self.add_row])
        move()
        print("the person:", move.__name__, self.lines[-1:])
        time.sleep(0.03)

    def slow_tests(self):
        """The person works while a command runs, and later than its first moments."""
        call = self.box.begin("Bash", {"command": "npm test"})
        print("while the tests run:")
        self.box.wait(3)
        self.person()
        call.end()

    def prompt(self, commands):
        self.box.prompt()
        if self.random.random() < 0.4:
            self.slow_tests()
        command = self.random.choice(commands).format(n=next(self.numbers))
        print("the agent:", command)
        self.box.tool_bash(command)
        self.box.send("Stop")

    def everything(self):
        return self.box.picture(), self.box.git_state()

    def check_nothing_is_lost(self):
        box = self.box
        texts = "".join(path.read_text() for path in box.project.glob("[os]*"))
        assert [line for line in self.lines if line not in texts] == []
        assert set(self.commits) <= set(box.shell("git rev-list --branches").split())
        if self.rows:
            assert (box.project / "dev.db").exists()
            with self.database() as database:
                assert [number for (number,) in database.execute("SELECT * FROM item")] == self.rows

    def restore(self):
        """Go back one prompt, see that undoing that gives the present, and go back again."""
        present = self.everything()
        outcome = self.box.restore(status=None)
        print("restore:", outcome)
        key = outcome.get("id")
        self.check_nothing_is_lost()
        if key:
            restored = self.everything()
            redo = self.box.undo(key)["id"]
            assert self.everything() == present
            self.box.undo(redo)
            assert self.everything() == restored


@pytest.mark.parametrize("disk", ["plain", "ignores-case"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("AGENTDOC_GIT_DAYS", 12 if LONG else 2))))
def test_no_restore_loses_the_persons_work(mount, box, seed, disk):
    if disk != "plain" and seed % 4:
        pytest.skip("the odd disk is slow, so it gets every fourth seed")
    if disk != "plain":
        mount(box.project, disk)
    box.start_seconds = 0  # A day makes its own pauses.
    day = Day(box, seed)
    for _ in range(4):
        day.person()
        day.prompt(AGENTS_COMMANDS)
        if day.random.random() < 0.5:
            day.person()
        if day.random.random() < 0.5:
            day.prompt(WRECKS)
        day.restore()
