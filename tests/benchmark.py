"""Speed and memory, as ratios measured in one run: python3 tests/benchmark.py [WORD ...]

A word picks the groups whose name holds it. Single events go through the registered command, each timed right after
a bare Python start, `python3 -I -S -c "import json, os"`, and a figure is the median of those pairs' ratios.
"""

import ast
import contextlib
import difflib
import functools
import itertools
import json
import os
import platform
import queue
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().with_name("helpers")))

import client
import corpus
import other_clients
from sandbox import IN_PROCESS, MODULE, PYTHON, Sandbox, released_source
from terminal import Terminal
from worker import NO_INOTIFY, served_by_worker

import agentdoc_hooks as hooks

ROUNDS = int(os.environ.get("ROUNDS", "50"))
FILES = [int(count) for count in os.environ.get("FILES", "1000,20000").split(",")]  # Where the real client works.
BASELINES = os.environ.get("BASELINE", "").split()  # Commits or files to measure beside the present module.
ALONE = os.environ.get("ALONE") == "1"  # Leave out the slower ways, which take very long in a large project.
# What other tools do at each step: a snapshot of the whole project, here as a hook before and after each call.
SHADOW_GIT = "git --git-dir=../shadow --work-tree=. "
PEERS = {
    "a shadow git repository": ("git init -q --bare ../shadow", f"{SHADOW_GIT} add -A && {SHADOW_GIT} write-tree"),
    "jj": ("jj git init --colocate", "jj util snapshot"),
}
NEVER_QUIET = b"is_quiet = lambda _: False\n"
BARE_START = [PYTHON, "-I", "-S", "-c", "import json, os"]
# A child starts with its parent's peak memory, so this small parent stands between us and what is measured.
PEAK = """
import os, sys
child = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ)
print(os.wait4(child, 0)[2].ru_maxrss, file=sys.stderr)
"""
TEXT_20_KB = "".join(f"line {number:05} of a file of twenty kB..\n" for number in range(555))
GROUPS = []


def group(function):
    GROUPS.append(function)
    return function


def row(name, figure):
    print(f"  {name:58}{figure}", flush=True)


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def best(action):
    return min(seconds(action) for _ in range(3))


class Bench(Sandbox):
    """A sandbox with the hooks installed, in which every event is timed."""

    def __init__(self, root):
        super().__init__(root / "box", root / "bytecode")
        self.run("install")
        self.command, self.times = ["sh", "-c", self.registered()], {}
        self.env["CLAUDE_PROJECT_DIR"] = str(self.project)
        self.send("SessionStart")

    def send(self, name, tool=None, **fields):
        stdin = json.dumps(self.payload(name, tool, **fields))
        bare_start = seconds(lambda: self.spawn(BARE_START, stdin))
        self.times.setdefault(name, []).append((seconds(lambda: self.spawn(self.command, stdin)), bare_start))
        return {}

    def measure(self, title, step, rounds=ROUNDS):
        """Repeat a step, and report each of its events and their total."""
        step(0)
        self.times.clear()
        for number in range(1, rounds + 1):
            step(number)
        figures = {
            name: (statistics.median(a / b for a, b in times), statistics.median(a for a, _ in times))
            for name, times in self.times.items()
        }
        figures.update({"all together": [*map(sum, zip(*figures.values()))]} if len(figures) > 1 else {})
        for name, (ratio, ours) in figures.items():
            row(f"{title}: {name}", f"{ratio:5.2f} × a start  {ours * 1000:6.1f} ms")
        assert self.errors() == "", self.errors()

    def peak_megabytes(self, argv, stdin=""):
        start = time.perf_counter()
        peak = int(self.spawn([PYTHON, "-I", "-S", "-c", PEAK, *argv], stdin).err.split()[-1])
        self.took = time.perf_counter() - start
        return peak / (2**20 if sys.platform == "darwin" else 2**10)

    def edit_step(self, number):
        self.tool_edit("a.txt", f"line {number:05}", f"LINE {number:05}").batch()


class Contender(Sandbox):
    """One way of running the real client, in a repository of its own."""

    timeout = 1200  # Its turn lasts while all the others take their steps too.

    def __init__(self, root, count, module=None, has_bridge=True, peer=None, env=None, agent=None):
        super().__init__(root, root / "bytecode")
        self.env["PATH"] += os.pathsep + os.path.dirname(shutil.which("jj") or "")
        self.env.update(env or {})
        self.agent = agent and agent(self)
        if module:
            assert self.spawn([PYTHON, module, "install"]).returncode == 0
            self.source = module.parent
        if module and agent:
            assert self.spawn([PYTHON, module, "install", "--host", agent.name]).returncode == 0
        if not has_bridge:
            shutil.rmtree(self.claude / "skills")
        repository(self, count)
        if peer:
            self.shell(" && ".join(peer))
            entry = [{"matcher": "Edit|Bash", "hooks": [{"type": "command", "command": f"({peer[1]}) >/dev/null"}]}]
            self.write(self.claude / "settings.json", json.dumps({"hooks": dict.fromkeys(hooks.TOOL_EVENTS, entry)}))
        if module:  # The first copy is made once, and is measured by itself.
            self.spawn(["sh", "-c", self.registered()], json.dumps(self.payload("UserPromptSubmit", prompt="go")))
            wait_for_finisher(self)
        self.times = {}

    def calls(self, repeats):
        path = self.project / "a.txt"
        edit, bash = (self.agent.edit, self.agent.shell) if self.agent else (client.edit, client.bash)
        yield "warm-up", bash("cat a.txt") if self.agent else client.read(path)
        for number in range(repeats):
            line = next(self.numbers)
            old, new = (f"{word} {line:05} of a file of twenty kB.." for word in ("line", "LINE"))
            yield "Edit" if number else "warm-up", edit(str(path), old, new)
            yield "Bash that writes" if number else "warm-up", bash(f"sed -i 1s/^/{line}/ untracked.py")
            yield "Bash that reads" if number else "warm-up", bash(f"grep -n {line} a.txt | head -5")

    def play(self, repeats):
        """Run one turn, a step at each `next`. A step lasts from the model's reply to the client's next request."""
        replies, requests = queue.Queue(), queue.Queue()

        def answer():
            requests.put(time.perf_counter())
            return replies.get()

        calls = list(self.calls(repeats))
        claude = functools.partial(client.Client(self, client.install()).play, flags=["--permission-mode=default"])
        thread = threading.Thread(target=self.agent.play if self.agent else claude, args=[answer] * (len(calls) + 1))
        thread.start()
        requests.get(timeout=60)
        for kind, call in calls:
            yield
            start = time.perf_counter()
            replies.put(call)
            self.times.setdefault(kind, []).append(requests.get(timeout=60) - start)
            time.sleep(0.05)  # So that what this client still does is not timed as the next one's.
        yield
        replies.put("done")
        thread.join()
        assert self.errors() == "", self.errors()


def wait_for_finisher(box):
    time.sleep(2)
    while [*box.state.glob("finisher-*"), *box.state.glob("trees/*/finisher")]:
        time.sleep(0.1)


@group
def steps_in_the_client(bench):
    """A figure is what is added to a step, against the client's own time for that step."""
    never_quiet = bench.write(bench.root / "waiting" / MODULE.name, MODULE.read_bytes() + NEVER_QUIET)
    ways = {
        "no hooks": {},
        "agentdoc": {"module": MODULE},
        "waiting for every step": {"module": never_quiet},
        "without the bridge": {"module": MODULE, "has_bridge": False},
        "with no worker": {"module": MODULE, "has_bridge": False, "env": {"AGENTDOC_NO_WORKER": "1"}},
    }
    ways.update({name: {"peer": peer} for name, peer in PEERS.items() if shutil.which(peer[0].split()[0])})
    if ALONE:
        ways = {name: ways[name] for name in ("no hooks", "agentdoc", "without the bridge")}
    race(bench.root, {**ways, **{name: {"module": module} for name, module in baselines(bench).items()}})


@group
def steps_in_other_clients(bench):
    modules = {"no hooks": None, "agentdoc": MODULE, **baselines(bench)}
    for agent in (other_clients.Codex, other_clients.Gemini, other_clients.Copilot):
        print(f"  {agent.name}")
        ways = {name: {"module": module, "agent": agent} for name, module in modules.items()}
        race(bench.root / agent.name, ways, rounds_per_turn=7)  # Gemini CLI stalls near a turn's thirtieth step.


def baselines(bench):
    """The other modules to measure, by name."""
    sources = {name: Path(name).read_bytes() if "/" in name else released_source(name) for name in BASELINES}
    return {name: bench.write(bench.root / hooks.digest(name) / MODULE.name, text) for name, text in sources.items()}


def race(root, ways, rounds_per_turn=15):
    """The first way is the client's own."""
    rivals = {
        (count, name): Contender(root / f"{count}-{number}", count, **way)
        for count in FILES
        for number, (name, way) in enumerate(ways.items())
    }
    for _ in range(0, ROUNDS, rounds_per_turn):
        for count in FILES:
            list(
                itertools.zip_longest(*(rivals[count, name].play(rounds_per_turn + 1) for name in ways))
            )  # They take turns.
    kinds = ("Edit", "Bash that writes", "Bash that reads")
    for count in FILES:
        own, *others = ([statistics.median(rivals[count, name].times[kind]) for kind in kinds] for name in ways)
        row(f"{count:,} files: {', '.join(kinds)}", "".join(f"{took * 1000:7.0f} ms        " for took in own))
        for name, times in zip(list(ways)[1:], others):
            added = [f"{(took - bare) * 1000:+7.0f} ms {took / bare - 1:5.2f} ×" for took, bare in zip(times, own)]
            row(f"  added by {name}", "".join(added) + f"   in all {sum(times) / sum(own) - 1:.2f} ×")


def timed_steps(bench, script, rounds):
    """Return the median time of a command's two events in a worker, without the command's own."""
    times = []
    for number in range(rounds):
        start = time.perf_counter()
        call = bench.begin("Bash", {"command": "make"})
        before = time.perf_counter() - start
        bench.shell(script.format(number))
        times.append(before + seconds(call.end))
    return statistics.median(times)


@group
def steps_without_inotify(bench):
    """A writing command's two events in a worker, as on macOS."""
    ways = {"polled": (MODULE, NO_INOTIFY), "scanned": (MODULE, "hooks.start_watching = lambda _: None")}
    ways.update({name: (module, "hooks.watcher_of = lambda _: None") for name, module in baselines(bench).items()})
    times = {name: [] for name in ways}
    with contextlib.ExitStack() as workers:
        boxes = {}
        for number, (name, (module, prelude)) in enumerate(ways.items()):
            boxes[name] = Contender(bench.root / str(number), FILES[-1], module)
            workers.enter_context(served_by_worker(boxes[name], prelude))
            boxes[name].prompt()
        for number, name in itertools.product(range(ROUNDS), ways):
            times[name].append(timed_steps(boxes[name], f"echo {number} > untracked.py", 1))
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, took in medians.items():
        row(f"{FILES[-1]:,} files, {name}", f"{took * 1000:5.0f} ms; polling takes {medians['polled'] / took:.2f} ×")


def resident_megabytes(process):
    return int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * 4096 / 2**20


@group
def worker_memory(bench):
    repository(bench, FILES[-1])
    with served_by_worker(bench) as worker:
        bench.prompt()
        wait_for_finisher(bench)
        bench.prompt()
        timed_steps(bench, "echo {} > untracked.py", 100)
        early = resident_megabytes(worker)
        timed_steps(bench, "echo {} > untracked.py", 900)
        title = f"{FILES[-1]:,} files: after 100 writing commands, and 1,000"
        row(title, f"{early:5.1f} MB, {resident_megabytes(worker) / early:.2f} × that")


@group
def rescue(bench):
    repository(bench, 1000)
    bench.commit({".gitignore": "data/\n*.db\n.env\n"})
    with served_by_worker(bench):
        bench.prompt()
        plain = timed_steps(bench, "echo {} > untracked.py", ROUNDS)
        bench.fill({f"data/{number // 500}/{number}": f"item {number}\n" for number in range(20_000)})
        bench.fill({"dev.db": os.urandom(50 * 2**20), ".env": "TOKEN=made-up\n"})
        bench.prompt()
        wait_for_finisher(bench)
        bench.prompt()
        touch = "echo {0} > untracked.py; echo {0} | dd of=dev.db conv=notrunc"
        beside = timed_steps(bench, "echo {} > untracked.py", ROUNDS)
        row(
            "a step beside 20,000 data files and a 50 MB database",
            f"{beside * 1000:5.1f} ms, {beside / plain:.2f} × without",
        )
        before = megabytes(bench.cache, bench.state)
        for _ in range(10):
            bench.prompt()
            touching = timed_steps(bench, touch, 20)
        growth = megabytes(bench.cache, bench.state) - before
        row("  one that writes the database", f"{touching * 1000:5.1f} ms, {touching / plain:.2f} ×")
        row("  growth over 200 of those, in 10 prompts", f"{growth:5.0f} MB")
        outside = bench.home / "backups"
        bench.fill({outside / f"{number // 500}/{number}": f"backup {number}\n" for number in range(20_000)})
        os.sync()
        start = time.perf_counter()
        call = bench.begin("Bash", {"command": f"rm -r {outside}"})
        row("holding 20,000 files outside the project", f"{time.perf_counter() - start:5.2f} s")
        assert "permissionDecision" not in call.reply
        shutil.rmtree(outside)
        row("  the hook after their deletion", f"{seconds(call.end):5.2f} s")
        wait_for_finisher(bench)
    for size in (50, 500):
        bench.write("trip.mov", os.urandom(2**20) * size)
        call = {"tool_use_id": f"call{size}", "tool_input": {"command": ": > trip.mov"}}
        peak = bench.peak_megabytes(bench.command, json.dumps(bench.payload("PreToolUse", "Bash", **call)))
        row(f"copying {size} MB before it is overwritten", f"{bench.took:5.2f} s, {peak:.0f} MB")


@group
def holding_for_a_turn(bench):
    """A prompt's first writing command takes the hold, so the prompt is timed with that and with its Stop."""
    bench.commit({f"src/{number // 100}/{number}": f"file {number}\n" for number in range(5000)})
    figures = []
    for prelude in ("hooks.hold_for_turn = lambda *_: None", ""):
        with served_by_worker(bench, prelude):
            bench.prompt()
            wait_for_finisher(bench)

            def turn():
                bench.prompt()
                bench.begin("Bash", {"command": "make"}).end()
                bench.send("Stop")

            turns = [seconds(turn) for _ in range(ROUNDS)]
            bench.prompt()
            figures.append((statistics.median(turns), timed_steps(bench, "echo {} > new.py", ROUNDS)))
    for name, without, held in zip(("a prompt", "a step"), *figures):
        row(f"5,000 loose objects: added to {name}", f"{(held - without) * 1000:+6.1f} ms, {held / without:.2f} ×")


def commands_in_tests():
    """The strings in the tests that start as a command does."""
    start = r"(?:cd|rm|mv|cp|git|find|sed|echo|cat|for|python3?|node|npm|make|tar|printf|docker|grep) "
    trees = [ast.parse(path.read_bytes()) for path in Path(__file__).parent.rglob("test_*.py")]
    texts = {node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)}
    return [text for text in texts if isinstance(text, str) and re.match(start, text)]


@group
def reading_commands(bench):
    def read(command):
        hooks.follow(hooks.Shell(str(bench.project), str(bench.home)), command)
        hooks.follow(hooks.BroadShell(str(bench.project), str(bench.home), {}), command)

    times = sorted(best(functools.partial(read, command)) for command in commands_in_tests())
    median, slow = (times[int(len(times) * share)] * 1000 for share in (0.5, 0.99))
    row(f"both readings of {len(times)} commands", f"{median:.2f} ms, and 99 in 100 under {slow:.2f} ms")


@group
def restore_of_10000_files(bench):
    modules = {"": MODULE, **{f", {name}": module for name, module in baselines(bench).items()}}
    for number, (name, module) in enumerate(modules.items()):
        box = Contender(bench.root / str(number), 10_000, module)
        box.send = lambda *event, box=box, **fields: box.spawn(
            ["sh", "-c", box.registered()], json.dumps(box.payload(*event, **fields))
        )
        box.prompt()
        box.tool_bash("rm -r src")
        box.send("Stop")
        wait_for_finisher(box)
        launcher = box.claude / "hooks/agentdoc_hooks.sh"
        program = ["sh", str(launcher)] if launcher.exists() else [PYTHON, str(module)]
        os.sync()  # Or else the restore waits for all that the setup has written.
        peak = Bench.peak_megabytes(box, [*program, "restore", "--yes"])
        count = sum(path.is_file() for path in (box.project / "src").rglob("*"))
        row(f"restore of {count:,} deleted files{name}", f"{box.took:5.2f} s, {peak:.0f} MB")


@group
def recording(bench):
    bench.write("a.txt", TEXT_20_KB)
    bench.measure("Edit of 20 KB, no repository", bench.edit_step)
    payload = bench.payload("PostToolUse", "Edit", tool_input={"file_path": str(bench.project / "a.txt")})
    row("peak memory", f"{bench.peak_megabytes(bench.command, json.dumps(payload)):5.1f} MB")


@group
def line_diff(_):
    def lock_file(bump):
        entry = '"p{0}": {{|"version": "1.{1}",|"dev": true,|"license": "MIT"|}},'
        return [line for n in range(4000) for line in entry.format(n, (2 * n + bump) % 99).split("|")]

    old, new = lock_file(0), lock_file(1)
    ours, theirs = best(lambda: hooks.line_diff(old, new)), seconds(lambda: list(difflib.unified_diff(old, new)))
    row("20,000-line lock file, every fifth line changed", f"{ours:5.2f} s, {ours / theirs:.3f} × difflib")


def peer_outcome(bench, argv, case):
    path = bench.write("file", case.original)
    refused = bench.spawn(argv, case.diff).returncode
    return corpus.outcome(case, None if refused else bench.read(path))


@group
def patch_accuracy(bench):
    def tally(name, cases, judge):
        outcomes = [judge(case) for case in cases]
        appliable = [outcome for case, outcome in zip(cases, outcomes) if case.kind in corpus.LANDS]
        right = f"{appliable.count('right') / len(appliable):6.1%} right of {len(appliable)}"
        row(name, f"{right}, {outcomes.count('wrong')} wrong of {len(cases)}")

    def ours(case):
        return corpus.outcome(case, hooks.apply_diff(case.original, case.diff).content)

    for dialect in corpus.DIALECTS:
        cases = list(corpus.cases(2026, 40, [dialect]))
        tally(f"apply_diff, {dialect}", cases, ours)
        if dialect == "numbered":
            for peer in ("patch -p1 --batch --forward --no-backup-if-mismatch -r -", "git apply --recount"):
                tally(f"  {peer.partition(' -')[0]}", cases, functools.partial(peer_outcome, bench, peer.split()))


@group
def patch_speed(_):
    rng = random.Random(0)
    shapes = {
        "distinct lines": lambda n: f"    value_{n} = compute({n}, 'item')",
        "ten lines shuffled": lambda n: f"    value_{rng.randrange(10)} = compute('item')",
        "one line repeated": lambda n: "    value = compute('item')",
    }
    for (shape, line), tag in itertools.product(shapes.items(), " -"):
        times = []
        for size in (20_000, 200_000):
            lines = [line(n) for n in range(size)]
            hunk = [" -"[n == 9] + text for n, text in enumerate(lines[size // 2 :][:20])]
            spoiled = 3 if tag == " " else 9
            hunk[spoiled] = hunk[spoiled].replace("compute", "compte")
            text, diff = "\n".join([*lines, ""]), "\n".join(["@@", *hunk, ""])
            times.append(best(functools.partial(hooks.apply_diff, text, diff)))
        figure = f"{times[0] * 1000:5.0f} ms in 20,000 lines, {times[1] / times[0]:.1f} × that in 200,000"
        row(f"{'fuzzy' if tag == ' ' else 'failing'} hunk, {shape}", figure)


def real_files(count):
    """This Python's own library, with its sizes and folders, repeated as often as it takes. No two files are equal."""
    library = Path(os.__file__).parent
    paths = sorted(path for path in library.rglob("*.py") if "site-packages" not in path.parts)
    for number, path in zip(range(count), itertools.cycle(paths)):
        yield f"src/{number // len(paths)}/{path.relative_to(library)}", path.read_bytes() + b"# %d\n" % number


def repository(bench, count):
    """A branch with a few changes, as in the middle of a task, and every part on."""
    for name, data in real_files(count):
        bench.write(name, data)
    bench.commit({"a.txt": TEXT_20_KB, ".ravenclaude/diff-budget.yaml": "defaults:\n  loc: 400\n"})
    bench.git("checkout", "-qb", "work")
    bench.commit({"src/0/0.py": "changed\n"})
    bench.write("untracked.py", "new\n")
    time.sleep(1)  # Git looks harder at files that are as young as its index.
    bench.git("status")
    usage = {"type": "assistant", "message": {"usage": {"input_tokens": 1000}, "content": "x" * 2000}}
    bench.write(bench.root / "chat.jsonl", (json.dumps(usage) + "\n") * 100)
    bench.run("doc", "new", "docs/chat.md")


def megabytes(*folders):
    statuses = [path.lstat() for folder in folders for path in folder.rglob("*") if path.is_file()]
    return sum({status.st_ino: status.st_size for status in statuses}.values()) / 2**20


def first_checkpoint(bench):
    """Time the first prompt's hook, and then the process that finishes its copy."""
    stdin = json.dumps(bench.payload("UserPromptSubmit", prompt="go"))
    start = time.perf_counter()
    peak = bench.peak_megabytes(bench.command, stdin)
    row(
        f"first checkpoint of {megabytes(bench.project / 'src'):.0f} MB: the hook",
        f"{bench.took:5.2f} s, {peak:.0f} MB",
    )
    wait_for_finisher(bench)
    row("  all is copied within", f"{time.perf_counter() - start:5.0f} s")
    row("  a later checkpoint's peak memory", f"{bench.peak_megabytes(bench.command, stdin):5.0f} MB")


def tool_steps(bench, rounds=ROUNDS):
    bench.measure("Edit", bench.edit_step, rounds)
    bench.measure("Bash that reads", lambda _: bench.tool_bash("grep -n x a.txt | head -5").batch(), rounds)
    bench.measure("Bash, no change", lambda _: bench.tool_bash("make -v").batch(), rounds)
    bench.measure("Bash that writes", lambda n: bench.tool_bash(f"sed -i 1s/^/{n}/ a.txt").batch(), rounds)


@group
def events_in_1000_files(bench):
    repository(bench, 1000)
    first_checkpoint(bench)
    bench.measure("Turn", lambda _: (bench.send("SessionStart"), bench.prompt("Now fix it."), bench.send("Stop")))
    tool_steps(bench)


@group
def events_in_20000_files(bench):
    repository(bench, 20_000)
    first_checkpoint(bench)
    bench.measure("Turn", lambda _: (bench.prompt("Now fix it."), bench.send("Stop")), rounds=9)
    tool_steps(bench, rounds=9)


@group
def checkpoints_in_100000_files(bench):
    for number, (name, data) in enumerate(real_files(100_000)):
        bench.write(name, data[-1000 - number % 1000 :])
    bench.commit()
    first_checkpoint(bench)
    bench.measure("Turn", lambda _: (bench.prompt("Now fix it."), bench.send("Stop")), rounds=3)
    with served_by_worker(bench) as worker:
        bench.prompt()
        took = timed_steps(bench, "echo {} > untracked.py", 15)
        row("a writing command in the worker", f"{took * 1000:5.0f} ms, {resident_megabytes(worker):.0f} MB")


@group
def store_size(bench):
    repository(bench, 1000)
    bench.prompt()
    blobs = bench.cache / ".texts"
    first = megabytes(blobs)
    bench.session = "another"
    bench.prompt()
    row("text stored by a first session, and by a second", f"{first:5.1f} MB, {megabytes(blobs) - first:.1f} MB")
    before = megabytes(bench.cache, bench.state)
    steps = [bench.payload(name, "Bash") for name in ("PreToolUse", "PostToolUse")]
    bench.configure(budget={"mode": "off"})
    bench.spawn(bench.argv("hook", prelude=IN_PROCESS + MANY_COMMANDS), json.dumps(steps))
    growth = megabytes(bench.cache, bench.state) - before
    row(
        "1,000 commands that each change a 20 KB file",
        f"{growth / (1000 * len(TEXT_20_KB) / 2**20):5.2f} × their texts",
    )


MANY_COMMANDS = """
before, after = json.load(sys.stdin)
for number in range(1000):
    call = {"tool_use_id": f"call{number}", "tool_input": {"command": "make"}}
    deliver({**before, **call})
    with open("a.txt", "r+") as file:
        file.write(f"{number:4}")
    deliver({**after, **call})
os._exit(0)
"""


LONG_HISTORY = """
before, after, prompt = json.load(sys.stdin)
for turn in range(700):
    own = {"prompt_id": f"turn{turn}", "session_id": f"session{turn // 50}"}
    if turn % 50 == 0:
        deliver({**prompt, **own, "hook_event_name": "SessionStart", "source": "startup"})
    deliver({**prompt, **own})
    call = {**own, "tool_use_id": f"call{turn}", "tool_input": {"command": "make"}}
    deliver({**before, **call})
    for number in range(100):
        with open(f"f{(turn * 100 + number) % 1000}", "w") as file:
            print(turn, number, file=file)
    if turn >= 500:
        lines = open("long.py").readlines()
        lines[turn * 7 % 5000] = f"changed({turn})" + os.linesep
        open("long.py", "w").write("".join(lines))
    deliver({**after, **call})
os._exit(0)
"""


@group
def flat_cost(bench):
    """The same step after a tenfold growth of everything that a long day makes grow."""
    bench.write("a.txt", TEXT_20_KB)
    line = json.dumps({"type": "assistant", "message": {"usage": {"input_tokens": 1000}, "content": "x" * 1000}})
    for scale in (1, 10):
        bench.write(bench.root / "chat.jsonl", (line + "\n") * 10_000 * scale)
        steps = [bench.payload(name, "Write") for name in ("PreToolUse", "PostToolUse")]
        bench.run("hook", stdin=json.dumps(steps), prelude=IN_PROCESS + LONG_SESSION % (100 * scale))
        bench.write("a.txt", TEXT_20_KB)
        print(f"  {10 * scale} MB transcript, {100 * scale} edits")
        bench.measure("  Edit", bench.edit_step)
        bench.measure("  Start", lambda _: bench.send("SessionStart"))


LONG_SESSION = """
steps = json.load(sys.stdin)
for number in range(%d):
    for step in steps:
        path = os.path.abspath(f"f{number}")
        step.update(tool_use_id=os.urandom(8).hex() if step is steps[0] else steps[0]["tool_use_id"])
        step["tool_input"] = {"file_path": path, "content": "x"}
        deliver(step)
        open(path, "w").write("x")
os._exit(0)
"""


@group
def long_history(bench):
    """70,000 changes in 700 prompts, 200 of which change a file of 5,000 lines. Times are beyond the start's."""
    bench.configure(budget={"mode": "off"})
    bench.write("long.py", "".join(f"value_{number} = compute({number})\n" for number in range(5000)))
    steps = [*(bench.payload(name, "Bash") for name in hooks.TOOL_EVENTS), bench.payload("UserPromptSubmit")]
    argv = bench.argv("hook", prelude=IN_PROCESS + "hooks.MAX_CARDS_PER_CALL = 200" + LONG_HISTORY)
    subprocess.run(argv, input=json.dumps(steps).encode(), env=bench.env, cwd=bench.project, check=True)
    script = ["sh", str(bench.claude / "hooks/agentdoc_hooks.sh")]
    start = best(lambda: bench.spawn([*script, "--version"]))
    row(f"{bench.sql('SELECT count(*) FROM change')[0][0]:,} changes; a command's start", f"{start:5.2f} s")
    (oldest,) = bench.sql("SELECT short_id FROM change ORDER BY id LIMIT 1")[0]
    commands = [f"log {oldest}", "log f7 --all", "turns", "log", "log --deleted", "log long.py:3501", "blame long.py"]
    for command in [*commands, "show long.py --before turn600", "review long.py", "review", "restore --dry-run"]:
        first = seconds(functools.partial(bench.spawn, [*script, *command.split()]))
        took = best(functools.partial(bench.spawn, [*script, *command.split()]))
        row(f"  {command}", f"{took - start:5.2f} s, the first time {first - start:.2f} s")
    began = time.perf_counter()
    with Terminal(bench, [*script, "watch"]) as terminal:
        terminal.wait_for("following")
        row("  watch's first screen", f"{time.perf_counter() - began - start:5.2f} s, {terminal.peak():.0f} MB")
        time.sleep(1)
        busy = terminal.cpu_seconds()
        time.sleep(3)
        row("  watch, idle", f"{(terminal.cpu_seconds() - busy) / 3:6.1%} of a core")


@group
def long_document(bench):
    times = []
    for size in (20_000, 200_000):
        old = "".join(
            f"Line {n} of the text. <!-- note -->\n" if n % 20 == 0 else f"Line {n} of the text.\n" for n in range(size)
        )
        new = old.replace("00 of", "00, edited, of") + "And why?\n"
        bench.write("chat.md", old)
        bench.run("doc", "add", "chat.md")
        bench.prompt()
        bench.send("Stop")
        bench.write("chat.md", new)
        times.append(best(lambda: bench.run("diff", "chat.md")))
    row(
        "`diff` on 20,000 lines, one in 100 edited",
        f"{times[0]:5.2f} s, {times[1] / times[0]:.1f} × that for 200,000",
    )


def patterns():
    """Each regular expression that the module spells out, and whether it is tried only at the start of a text."""
    tree = ast.parse(MODULE.read_text(encoding="utf-8"))
    methods = {id(node.value): node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        if name == "self.take" or (name.startswith("re.") and name.count(".") == 1 and name != "re.escape"):
            with contextlib.suppress(NameError):  # It is put together from local names, or is in a table below.
                how = methods.get(id(node)) if name == "re.compile" else name
                yield eval(ast.unparse(node.args[0]), vars(hooks)), str(how).endswith(("match", "take"))
    yield from ((pattern, True) for pattern in hooks.DEFINITIONS)
    yield from ((pattern, False) for table in hooks.SECRETS_IN_COMMANDS.values() for pattern in table)


@group
def regular_expressions(_):
    """Feed each one long repetitions of its own parts, and see how the slowest of them grows."""

    def cost(pattern, at_start, lead, unit, length):
        text, compiled = lead + unit * (length // len(unit)) + "\0", re.compile(pattern)
        text = text.encode() if isinstance(pattern, bytes) else text
        return seconds(lambda: compiled.match(text) if at_start else compiled.findall(text))

    growths = []
    for pattern, at_start in dict(patterns()).items():
        atoms = {*re.findall(r"[A-Za-z_]{2,}|[^\w\s]", str(pattern).replace("\\", "")), *" \na1\\"}
        inputs = itertools.product(["", '"', "@@", "a ", "<!--"], atoms | {a + b for a in atoms for b in ' a"'})
        for slowest in sorted(inputs, key=lambda given: cost(pattern, at_start, *given, 2000))[-3:]:
            short, long = (min(cost(pattern, at_start, *slowest, n) for _ in range(3)) for n in (5000, 50_000))
            growths.append((long / max(short, 1e-4), pattern))
    growth, pattern = max(growths, key=lambda pair: pair[0])
    row(f"the worst of {len(growths) // 3}, on ten times the input", f"{growth:5.1f} × the time: {pattern!r:.40}")


@group
def growth(_):
    """Ten times the input should take about ten times as long."""

    def numbered(n, form):
        return "".join(form.format(number) for number in range(n))

    def patch(n, every, form):
        """Add a line after one in `every`, with three lines of context. Hunks that would touch are one."""
        old = numbered(n, "    line_{}()\n").splitlines(True)
        diff = ["--- f\n+++ f\n"]
        size, step = (6, every) if every > 6 else (n, n)
        for count, start in enumerate(range(0, n, step)):
            body = [" " + old[at] + "+    more()\n" * (at % every == 2) for at in range(start, start + size)]
            added = sum("more" in text for text in body)
            diff += [f"@@ -{start + 1},{size} +{start + count + 1},{size + added} @@\n", *body]
        return hooks.apply_diff, "".join(old), form("".join(diff))

    wrote = functools.partial(hooks.wrote, path="f", cwd="/w", home="/h")
    jobs = {
        "a chain of commands": lambda n: (wrote, numbered(n, "cd d{}; tee f; cd ..; ")),
        "many variables and subshells": lambda n: (wrote, numbered(n, "v{}=x; (tee $v1); ")),
        "a long script": lambda n: (wrote, "python3 - <<E\n" + numbered(n, "open('f{}', 'w')\n") + "E"),
        "many exact hunks": lambda n: patch(n, 10, str),
        "many hunks with a slip each": lambda n: patch(n, 10, lambda diff: diff.replace("3()", "3();")),
        "one long hunk with a slip": lambda n: patch(n, 4, lambda diff: diff.replace("line_3()", "lne_3()")),
        "one long hunk for another file": lambda n: patch(n, 4, lambda diff: diff.replace("1()", "1(x)")),
        "comments that never close": lambda n: (hooks.strip_comments, numbered(n, "<!-- `{} ") + "<!-- agent:x -->"),
        "a long YAML list": lambda n: (lambda text: hooks.Yaml("", text).read(), "a:\n" + numbered(n, "- 'x{}'\n")),
    }
    for name, job in jobs.items():
        short, long = (best(functools.partial(*job(n))) for n in (2000, 20_000))
        row(f"{name}, 20,000 against 2,000", f"{long / short:5.1f} ×, {long:.2f} s")


def main(words):
    print(f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores")
    for function in GROUPS:
        if not words or any(word in function.__name__ for word in words):
            print(function.__name__.replace("_", " "))
            with tempfile.TemporaryDirectory() as root:
                function(Bench(Path(root)))


if __name__ == "__main__":
    main(sys.argv[1:])
