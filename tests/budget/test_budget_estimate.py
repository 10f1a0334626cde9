"""Git is spared in most steps, and every verdict is still the one that git's count gives."""

import json
import random

import pytest
from sandbox import LONG

LIMITS = {".ravenclaude/diff-budget.yaml": "defaults: {files: 4, loc: 40}\nyellow: {files: 6, loc: 60}\n"}


def lines(name, count):
    return "".join(f"{name} {number}\n" for number in range(count))


@pytest.fixture
def counts(box):
    """Start a branch, and return how to tell the number of times that git has counted."""
    box.commit({**LIMITS, ".gitignore": "*.log\n", **{name: lines(name, 80) for name in ("a", "b", "src/c")}})
    box.git("checkout", "-qb", "work")
    box.prompt()
    trace = box.write(box.root / "trace", "")
    box.env["GIT_TRACE"] = str(trace)
    return lambda: trace.read_text().count("built-in: git diff --numstat")


def is_denied(box, name="b", text="one more\n"):
    arguments = {"file_path": str(box.project / name), "content": box.read(name) + text}
    return box.begin("Write", arguments).reply.get("permissionDecision") == "deny"


def test_small_steps_need_one_count(box, counts):
    box.tool_edit("a", "a 1\n", "A 1\n")
    box.tool_edit("a", "a 2\n", "A 2\n")
    box.tool_bash("sed -i 1d b; echo x > run.log")
    box.tool_write("src/new", "new\n")
    box.tool_edit("b", "b 5\n", "B 5\n")
    assert counts() == 1


@pytest.mark.parametrize(
    "unseen",
    [
        "seq 70 >> a",
        "seq 70 > new",
        "mkdir -p src/deep/er; seq 70 > src/deep/er/new",
        "rm src/c",
        "echo > .gitignore",
        "git add -f big.log",
        "git checkout -q large",
        "git reset -q --soft large",
    ],
)
def test_what_the_person_does_counts_from_the_next_checkpoint(box, counts, unseen):
    box.shell("git checkout -qb large; seq 70 > large; git add -A; git commit -qm x; git checkout -q work")
    box.write("big.log", lines("log", 70))
    assert not is_denied(box)
    box.shell(unseen)
    box.tool_script("true")
    assert is_denied(box) == (json.loads(box.run("budget", "--json", status=None).out)["tier"] == "red")


def test_an_edit_that_breaks_a_rename(box, counts):
    box.shell("mv a moved; sed -i '1,19s/.*/other text &/' moved")
    box.begin("Write", {"file_path": str(box.project / "b"), "content": lines("b", 81)})
    assert is_denied(box, "moved", "x" * 2000 + "\n")


@pytest.mark.parametrize("seed", range(12 if LONG else 2))
def test_a_random_day_is_denied_just_when_git_says_red(box, counts, seed):
    rng = random.Random(seed)
    for step in range(14):
        name = rng.choice(["a", "b", "src/c", "src/d", "e.log"])
        command = rng.choice([f"seq {step} {step + rng.randrange(12)} >> {name}", f"touch {name}; sed -i 3,7d {name}"])
        rng.choice([box.tool_bash, box.tool_bash, box.shell])(command)
        box.tool_script("true")
        text = lines(f"step {step}", rng.randrange(1, 9))
        denied = is_denied(box, "b", text)
        old = box.read("b")
        box.write("b", old + text)
        assert denied == (json.loads(box.run("budget", "--json", status=None).out)["tier"] == "red"), step
        if rng.random() < 0.5:
            box.write("b", old)
