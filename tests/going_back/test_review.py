"""Going through what is new since the person last looked, and keeping or dropping each piece."""

import itertools
import json
import random
import re
import time

import pytest
from sandbox import LONG, changed_lines
from terminal import Terminal

NUMBERS = "".join(f"line {number}\n" for number in range(30))


def review(box):
    rows = map(json.loads, box.run("review", "--json").out.splitlines())
    return {box.names([row["path"]])[0]: changed_lines(row) for row in rows}


@pytest.fixture
def worked(box):
    box.commit({"a": NUMBERS, "gone": "old\n"})
    box.prompt()
    box.tool_edit("a", "line 3\n", "three\n")
    box.session = "another"
    box.prompt()
    box.tool_edit("a", "line 25\n", "twenty-five\n", agent_id="helper")
    box.tool_bash("mkdir new; echo made > new/b; rm gone")
    box.send("Stop")


def test_it_spans_sessions_and_leaves_out_the_persons_lines(box, worked):
    box.shell("sed -i 's/line 14/mine/' a")
    expected = {"a": ["-line 3", "+three", "-line 25", "+twenty-five"], "gone": ["-old"], "new/b": ["+made"]}
    assert review(box) == expected and "3 files to review, +3 -3" in box.run("review").out


def test_a_line_that_the_person_has_changed_is_theirs(box, worked):
    box.shell("sed -i 's/three/three, mended/' a")
    assert review(box)["a"] == ["-line 25", "+twenty-five"]


def test_each_hunk_stands_under_the_prompt_that_made_it(box):
    box.commit({"a": NUMBERS})
    for prompt, old, new in [("cut", "line 3\n", ""), ("spell", "line 14", "fourteen"), ("add", "25\n", "25\nmore\n")]:
        box.prompt(prompt)
        box.tool_edit("a", old, new)
    box.prompt("wreck")
    box.tool_bash("rm a")
    box.restore()
    with Terminal(box, box.argv("review"), size=(60, 80)) as terminal:
        for number in (1, 2, 3):
            terminal.wait_for(f"({number}/3)")
            terminal.type("n\n")
        headings = [line.split()[1] for line in terminal.text().splitlines() if line.startswith("❯")]
    assert headings == ["cut", "spell", "add"]


def test_a_kept_hunk_does_not_return(box, worked):
    before = box.tree()
    box.run("review", "keep", "a", "--hunk", "1")
    assert box.tree() == before
    box.prompt()
    box.tool_edit("a", "line 14\n", "fourteen\n")
    assert review(box)["a"] == ["-line 14", "+fourteen", "-line 25", "+twenty-five"]
    box.run("review", "keep")
    assert review(box) == {}


def test_the_persons_commit_keeps_what_is_in_it_and_the_agents_keeps_nothing(box, worked):
    box.shell("git commit -qm mine a")
    box.prompt()
    box.tool_bash("git add -A; git commit -qm all")
    assert list(review(box)) == ["gone", "new/b"]


def test_dropping_a_hunk_is_told_once_and_can_be_undone(box, worked):
    before = box.tree()
    key = json.loads(box.run("review", "drop", "a", "--hunk", "1", "--yes", "--json").out)["id"]
    assert review(box)["a"] == ["-line 25", "+twenty-five"] and "line 3\n" in box.read("a")
    box.session = "session-1"
    assert "took back" in box.prompt()["additionalContext"] and box.prompt() == {}
    box.undo(key)
    assert box.tree() == before and review(box)["a"][:2] == ["-line 3", "+three"]


def test_dropping_everything(box, worked):
    box.run("review", "drop", ".", "--yes")
    assert box.shell("git status --short") == "" and not (box.project / "new").exists() and review(box) == {}


def test_on_a_terminal_it_steps_through_the_hunks(box, worked):
    with Terminal(box, box.argv("review", "a")) as terminal:
        terminal.wait_for("(1/2) Keep it?")
        terminal.type("y\n")
        terminal.wait_for("(1/1) Keep it?")
        terminal.type("d\n")
        terminal.wait_for("That was all.")
    assert box.read("a") == NUMBERS.replace("line 3\n", "three\n") and "a" not in review(box)


def test_a_remark_a_reason_and_a_keep_that_is_taken_back(box, worked):
    keys = [("c", "Remark:"), ("Why this?", "Your remark"), ("a", "That was all.")]
    more = [("k", "(1/1)"), ("z", "(1/2)"), ("n", "(2/2)"), ("x", "Why?"), ("Not wanted", "That was all.")]
    for steps in (keys, more):
        with Terminal(box, box.argv("review", "a"), size=(60, 80)) as terminal:
            terminal.wait_for("(1/2) Keep it?")
            for answer, outcome in steps:
                terminal.passed = len(terminal.output)
                terminal.type(answer + "\n")
                terminal.wait_for(outcome)
        box.run("review", "reopen")
    told = box.prompt()["additionalContext"]
    assert re.search(r"own words:\n- a:\d+: Why this\?\n- a:\d+ \(I dropped this\): Not wanted", told)
    assert "Why this" not in str(box.prompt())


def test_the_persons_difftool_gets_the_kept_text_and_never_a_secret(box):
    box.commit({"a": "one\n", ".env": "KEY=made-up\n"})
    box.git("config", "diff.tool", "mine")
    box.git("config", "difftool.mine.cmd", 'cat "$LOCAL" "$REMOTE"')
    box.tool_bash("echo two > a; echo KEY=other > .env")
    done = box.run("review", "--tool")
    assert done.out.startswith("one\ntwo\n") and "KEY" not in done.out and ".env" in done.err
    assert list((box.root / "tmp").iterdir()) == []


class Author:
    """Changes a file at random, and knows who wrote each line and what the file would be without the agent."""

    def __init__(self, box, seed):
        self.box = box
        self.random = random.Random(seed)
        self.numbers = itertools.count()
        self.name = "a"
        # Each slot lies between lines that nobody touches, and has its lines as they are and as they were last kept.
        self.slots = [{"now": [line], "kept": [line]} for line in (self.new_line(None) for _ in range(6))]
        self.prompt = None
        box.commit({"a": self.text("now")})

    def new_line(self, prompt):
        return f"text {next(self.numbers)}", prompt

    def lines(self, side):
        return [line for at, slot in enumerate(self.slots) for line in [*slot[side], (f"fixed {at}", None)]]

    def text(self, side):
        return "".join(text + "\n" for text, _ in self.lines(side))

    def change(self, lines, prompt):
        at = self.random.randrange(len(lines) + 1)
        lines[at : at + self.random.randrange(2)] = [self.new_line(prompt) for _ in range(self.random.randrange(3))]

    def agent(self):
        self.prompt = f"prompt {next(self.numbers)}"
        self.box.prompt(self.prompt)
        for _ in range(self.random.randint(1, 2)):
            self.change(self.random.choice(self.slots)["now"], self.prompt)
            self.box.tool_write(self.name, self.text("now"))
        if self.random.random() < 0.3:
            self.box.tool_bash("git stash -q")
            self.box.tool_bash("git stash pop -q")
        self.box.send("Stop")

    def person(self):
        slot = self.random.choice(self.slots)
        if slot["now"] == slot["kept"]:
            self.change(slot["now"], None)
            slot["kept"] = list(slot["now"])
            time.sleep(0.03)
            self.box.write(self.name, self.text("now"))

    def keep(self):
        self.box.run("review", "keep")
        for slot in self.slots:
            slot["kept"] = list(slot["now"])


@pytest.mark.parametrize("seed", range(20 if LONG else 4))
def test_blame_and_review_against_an_oracle_that_tags_each_line(box, seed):
    box.start_seconds = 0  # The author makes its own pauses.
    author = Author(box, seed)
    author.agent()
    for _ in range(12):
        author.random.choice([author.agent, author.agent, author.person, author.person, author.keep])()
        rows = map(json.loads, box.run("blame", "a", "--json").out.splitlines())
        assert [(row["text"], row["prompt"]) for row in rows] == author.lines("now")
        now, kept = (set(author.text(side).splitlines()) for side in ("now", "kept"))
        expected = {"+" + line for line in now - kept} | {"-" + line for line in kept - now}
        assert set(review(box).get("a", ())) == expected
    box.run("review", "drop", "a", "--yes", status=0 if expected else 1)
    assert (box.read("a"), box.errors()) == (author.text("kept"), "")


@pytest.mark.parametrize("command", ["review drop", "restore", "restore --back 1"])
@pytest.mark.parametrize("scripts", [["mv a c"], ["mv a b", "mv b c"], ["echo more >> a", "mv a c", "echo 1 >> c"]])
def test_a_renamed_file_goes_back_to_its_old_name_when_the_new_one_is_given(box, command, scripts):
    box.commit({"a": NUMBERS})
    before = box.picture()
    box.prompt()
    for script in scripts:
        box.tool_bash(script)
    assert "renamed from a" in box.run("review").out
    box.run(*command.split(), "c", "--yes")
    assert box.picture() == before


@pytest.mark.parametrize("command", ["review drop", "restore"])
def test_a_new_file_under_the_old_name_stays_when_the_renamed_one_goes(box, command):
    box.commit({"a": NUMBERS})
    box.prompt()
    box.tool_bash("mv a a.bak")
    box.tool_write("a", "new\n")
    box.run(*command.split(), "a.bak", "--yes")
    assert (list(box.tree()), box.read("a")) == (["a"], "new\n")


def test_without_git_on_the_path_the_tool_is_not_taken_from_the_project(box):
    box.write("git", "#!/bin/sh\n: > ran\n").chmod(0o755)
    box.prompt()
    box.tool_write("a", "new\n")
    assert "not on the PATH" in box.run("review", "--tool", env={"PATH": "."}, status=3).err
    assert not (box.project / "ran").exists()
