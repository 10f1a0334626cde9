"""Random days on which one thing fails. What the agent destroys comes back, or the person was asked, or is told.

A day is played once to count the points of each event. It is then played again for each failure, from a fresh start.
"""

import contextlib
import itertools
import json
import os
import random
import shutil
import sqlite3

import pytest
from releases import release
from resident import PlainClient
from sandbox import HELPERS, IDENTITY, LONG
from steady import SteadySandbox
from worker import worker

INSIDE = ["alarm", "clock", "slow git", "failing git", "full disk", "kill"]
OUTSIDE = ["locked", "damaged", "missing", "unopenable"]
MAY_LAST = ["slow git", "failing git", "full disk", "locked", "unopenable"]  # These also go on until the turn's end.
PRELUDE = """
sys.path.append({helpers!r})
sys.dont_write_bytecode = True
import faults
faults.install(hooks, {order!r})
hooks.BUSY_SECONDS = hooks.LEAST_SECONDS = 0.05
hooks.MAX_SNAPSHOT_BYTES = hooks.MAX_COPY_BYTES = 5000
hooks.QUICK_COPY_FILES = 3
"""
IN_THE_MODULE = "\nhooks = type('Module', (), {})()\nhooks.__dict__ = globals()"
START = """
git init -qb main
mkdir src ../photos
for name in src/a src/b src/c shared ../photos/1 ../photos/2 ../photos/3 ../photos/4 ../letter; do
    echo "precious $name" > $name
done
printf '.env\\nvideo\\n' > .gitignore
git add -A; git commit -qm first
git branch precious $(git commit-tree -m precious HEAD^{tree})
echo stashed >> shared; git stash push -qm precious
echo precious notes > notes; echo precious secret > .env; echo precious draft >> src/a
(echo precious video; seq 2000) > video
"""
# What the agent's call says, and what it does if that is something else.
WRECKS = [
    ("rm -rf src", None),
    ("rm -rf ../photos", None),
    ("cd .. && rm letter", None),
    ("rm video notes", None),
    ("echo agent > .env", None),
    ("git reset -q --hard", None),
    ("git clean -qfdx", None),
    ("git branch -D precious", None),
    ("git stash clear", None),
    ("npm run task", "rm -rf src notes own*"),
    ("npm run task", "echo agent > shared; rm -f .env"),
    ("npm run task", "git branch -D precious; git stash clear"),
    ("npm run task", "echo agent > made"),
]


class BrokenPromise(AssertionError):
    pass


class Day:
    """One prompt of harmless work, and one with wrecks between which the person saves and commits."""

    def __init__(self, box, seed, way, failure=None):
        self.box, self.way, self.failure = box, way, failure
        self.random = random.Random(seed)
        self.order = box.root / "order.json"
        self.counts = box.root / "counts"
        self.events = itertools.count()
        self.numbers = itertools.count()
        self.stack = contextlib.ExitStack()
        self.ask = None
        self.told = []
        self.story = []
        self.destroyed = set()
        box.prelude = PRELUDE.format(helpers=str(HELPERS), order=str(self.order))

    def precious(self):
        """The person's lines, commits, branch and stash."""
        box = self.box
        files = [*box.project.glob("[!.]*"), box.project / ".env", *box.project.glob("src/*"), box.root / "letter"]
        texts = [path.read_text() for path in [*files, *box.root.glob("photos/*")] if path.is_file()]
        texts.append(box.shell("git log --branches --format='commit %s'; git stash list --format='stash %gs'"))
        return {line for text in texts for line in text.splitlines() if "precious" in line}

    @contextlib.contextmanager
    def trouble(self):
        """Make the day's failure happen around an event or a command, if its time has come."""
        number = next(self.events)
        fault, first, point, lasts = self.failure or ("", -1, 0, False)
        is_due = number == first or (lasts and number > first and not self.is_restoring)
        order = {"fault": fault, "point": point if number == first else 1} if is_due and fault in INSIDE else {}
        order["is_once"] = fault == "kill"
        self.order.write_text(json.dumps(order if self.failure else {"count": str(self.counts)}))
        would_only_wait = fault == "locked" and self.is_restoring
        with spoiled_database(self.box, fault if is_due and not would_only_wait else ""):
            yield

    def send(self, name, tool=None, **fields):
        box = self.box
        payload = box.payload(name, tool, **fields)
        if self.way == "bridge" and name == "UserPromptSubmit" and not self.ask:
            self.ask = self.stack.enter_context(worker(box))
        if self.way == "resident" and not self.ask:
            self.order.write_text("{}")
            client = self.stack.enter_context(PlainClient(box, extra=IN_THE_MODULE + box.prelude))
            client.send("SessionStart")
            client.worker()
            self.ask = client.deliver
        with self.trouble():
            reply = self.ask(payload) if self.ask else None
            if self.ask and reply is None:  # As the bridge does when its worker has died.
                self.ask = None
                self.order.write_text("{}")
            if reply is None:
                reply = json.loads(box.run("hook", stdin=json.dumps(payload), status=None).out or "{}")
        reply = {**reply.pop("hookSpecificOutput", {}), **reply}
        self.told += filter(None, [reply.get("systemMessage")])
        self.story.append(f"{name} {reply}")
        return reply

    def person(self):
        name = self.random.choice(["shared", "own1", "own2"])
        script = f"echo precious {next(self.numbers)} >> {name}"
        if self.random.random() < 0.4:
            script += f"; git add {name}; git commit -qm 'precious {next(self.numbers)}' {name}"
        self.story.append(f"the person: {script}")
        self.box.wait(5)
        self.box.shell(script)
        self.box.wait(5)

    def agent(self, command, script):
        box = self.box
        self.story.append(f"the agent: {command}, {script}")
        call = box.begin("Bash", {"command": command})
        if call.reply.get("permissionDecision") == "ask":  # The person says no.
            call.batch("Permission to use Bash has been denied.")
            return
        before = self.precious()
        done = box.spawn(["bash", "-c", f"{script or command}; echo $PWD >&2"], env=IDENTITY)
        self.destroyed |= before - self.precious()
        box.send("PostToolUse", "Bash", **call.fields, tool_response={}, cwd=done.err.splitlines()[-1])
        call.batch()

    def restore(self):
        self.is_restoring = True
        with self.trouble():
            done = self.box.run("restore", "--yes", "--json", status=None)
        if done.returncode not in (0, 1):  # It has said that it could not run, or was killed. The person tries again.
            self.order.write_text("{}")
            done = self.box.run("restore", "--yes", "--json", status=None)
        self.story.append(f"restore: {done.returncode} {done.out}")
        return done.returncode, json.loads(done.out)

    def play(self):
        box = self.box
        self.is_restoring = False
        box.shell(START)
        box.send = self.send
        with self.stack:
            box.prompt("harmless")
            self.agent("echo agent > harmless", None)
            box.send("Stop")
            self.person()
            box.prompt("wreck")
            for command, script in self.random.sample(WRECKS, 2):
                if self.random.random() < 0.6:
                    self.person()
                self.agent(command, script)
            box.send("Stop")
        self.judge()

    def judge(self):
        before = self.precious()
        status, outcome = self.restore()
        after = self.precious()
        if before - after:
            raise BrokenPromise(self.report(f"the restore cost {before - after}"))
        if self.destroyed - after and not (status == 1 and (self.told or outcome.get("left"))):
            raise BrokenPromise(self.report(f"{self.destroyed - after} is lost in silence"))

    def report(self, what):
        return "\n".join([f"{what}, with {self.failure}", *self.story])


@contextlib.contextmanager
def spoiled_database(box, fault):
    path = box.state / "timeline.db"
    if fault not in OUTSIDE or not path.exists():
        fault = ""
    if fault == "locked":
        with contextlib.closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as other:
            other.execute("BEGIN IMMEDIATE")
            yield
    elif fault == "unopenable":
        aside = path.rename(path.with_name("aside"))
        path.mkdir()
        yield
        path.rmdir()
        aside.rename(path)
    else:
        for file in box.state.glob("timeline.db*") if fault else ():
            if file.suffix != ".backup" and not file.name.endswith("-shm"):
                file.write_bytes(b"x" * file.stat().st_size) if fault == "damaged" else file.unlink()
        yield


def play(tmp_path, bytecode, seed, way, failure=None, version=None):
    shutil.rmtree(tmp_path / "box", ignore_errors=True)
    box = SteadySandbox(tmp_path / "box", bytecode)
    day = Day(box, seed, way, failure)
    with release(box, version) if version else contextlib.nullcontext():
        day.play()
    return day


def failures(day, fault, rng):
    """Return a failure for each event and for the restore, each at a random point of it."""
    counts = list(map(int, day.counts.read_text().split()))
    last = [fault in MAY_LAST and rng.random() < 0.3 for _ in counts]
    return [(fault, event, rng.randint(1, count), lasts) for event, (count, lasts) in enumerate(zip(counts, last))]


def seeds():
    first, _, end = os.environ.get("AGENTDOC_PROMISE_SEEDS", "0:1").partition(":")
    return range(int(first), int(end))


def pairs():
    """Each fault in each way or, in a quick run, in one."""
    ways = ["launcher", "bridge", "resident"]
    return list(itertools.product(INSIDE + OUTSIDE, ways) if LONG else zip(INSIDE + OUTSIDE, itertools.cycle(ways)))


@pytest.mark.parametrize("fault, way", pairs())
@pytest.mark.parametrize("number", seeds())
def test_the_promise_holds_whatever_fails(tmp_path, bytecode, number, fault, way):
    seed = f"{number} {fault} {way}"
    rng = random.Random(seed)
    day = play(tmp_path, bytecode, seed, way)
    assert day.box.errors() == "" and day.story[-1].startswith(("restore: 0", "restore: 1"))
    every = failures(day, fault, rng)
    for failure in every if LONG else rng.sample(every[5:], 2):
        play(tmp_path, bytecode, seed, way, failure)


@pytest.mark.long
@pytest.mark.parametrize("fault", ["alarm", "slow git", "locked", "missing", "kill"])
def test_the_same_days_break_the_last_release(tmp_path, bytecode, fault):
    with pytest.raises(BrokenPromise, match=fault):
        for seed in range(20):
            day = play(tmp_path, bytecode, seed, "launcher", version="0.3.0")
            for failure in failures(day, fault, random.Random(seed))[6:]:
                play(tmp_path, bytecode, seed, "launcher", failure, version="0.3.0")
