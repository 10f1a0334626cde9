"""Speed and memory, as ratios measured in one run: python3 tests/benchmark.py [WORD ...]

A word picks the groups whose name holds it. Events go through the registered command, each timed right after
the floor, `python3 -I -S -c "import json, os"`, and a figure is the ratio of the two medians.
"""

import difflib
import functools
import itertools
import json
import os
import platform
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import corpus
from sandbox import PYTHON, Sandbox

import agentdoc_hooks as hooks

ROUNDS = int(os.environ.get("ROUNDS", "30"))
FLOOR = [PYTHON, "-I", "-S", "-c", "import json, os"]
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
        floor = seconds(lambda: self.spawn(FLOOR, stdin))
        self.times.setdefault(name, []).append((seconds(lambda: self.spawn(self.command, stdin)), floor))
        return {}

    def measure(self, title, step, rounds=ROUNDS):
        """Repeat a step, and report each of its events and their total."""
        step(0)
        self.times.clear()
        for number in range(1, rounds + 1):
            step(number)
        medians = {name: [*map(statistics.median, zip(*times))] for name, times in self.times.items()}
        for name, (ours, floor) in medians.items():
            row(f"{title}: {name}", f"{ours / floor:5.2f} × floor  {ours * 1000:6.1f} ms")
        if len(medians) > 1:
            row(f"{title}: the whole step", f"{sum(ours for ours, _ in medians.values()) * 1000:21.1f} ms")
        assert self.errors() == "", self.errors()

    def peak_megabytes(self, argv, stdin=""):
        peak = int(self.spawn([PYTHON, "-I", "-S", "-c", PEAK, *argv], stdin).err.split()[-1])
        return peak / (2**20 if sys.platform == "darwin" else 2**10)

    def edit_step(self, number):
        self.tool_edit("a.txt", f"line {number:05}", f"LINE {number:05}").batch()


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
    ours, theirs = best(lambda: hooks.diff_hunks(old, new)), seconds(lambda: list(difflib.unified_diff(old, new)))
    row("20,000-line lock file, every fifth line changed", f"{ours:5.2f} s, {ours / theirs:.3f} × difflib")


def peer_outcome(bench, argv, case):
    path = bench.write("file", case.original)
    refused = bench.spawn(argv, case.diff).returncode
    return corpus.outcome(case, None if refused else bench.read(path))


@group
def patch_accuracy(bench):
    def tally(name, cases, judge):
        outcomes = [judge(case) for case in cases]
        appliable = [outcome for case, outcome in zip(cases, outcomes) if case.expected is not None]
        right = f"{appliable.count('right') / len(appliable):6.1%} right of {len(appliable)}"
        row(name, f"{right}, {outcomes.count('wrong')} wrong of {len(cases)}")

    def ours(case):
        return corpus.outcome(case, hooks.apply_diff(case.original, case.diff).content)

    for dialect in corpus.DIALECTS:
        cases = list(corpus.cases(2026, 40, [dialect]))
        tally(f"apply_diff, {dialect}", cases, ours)
        if dialect == "numbered":
            for peer in ("patch -p1 --batch --forward --no-backup-if-mismatch -r -", "git apply --recount"):
                tally(f"  {peer[:19]}", cases, functools.partial(peer_outcome, bench, peer.split()))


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


def main(words):
    print(f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores")
    for function in GROUPS:
        if not words or any(word in function.__name__ for word in words):
            print(function.__name__.replace("_", " "))
            with tempfile.TemporaryDirectory() as root:
                function(Bench(Path(root)))


if __name__ == "__main__":
    main(sys.argv[1:])
