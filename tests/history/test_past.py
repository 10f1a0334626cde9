"""What a file held, and which prompt wrote each of its lines."""

import json
import time
from datetime import datetime

import pytest
from sandbox import changed_lines

CODE = "def total(items):\n    amount = 0\n\n    return amount\n"


@pytest.fixture(autouse=True)
def worked(box):
    box.commit({"a.py": CODE})
    box.prompt("first")
    box.tool_edit("a.py", "amount = 0", "amount = sum(items,start=0)")
    box.prompt("second")
    box.tool_edit("a.py", "return amount", "return round(amount)")
    box.send("Stop")


def prompts(box, name="a.py"):
    return [json.loads(line)["prompt"] for line in box.run("blame", name, "--json").out.splitlines()]


def test_blame_gives_each_line_its_prompt(box):
    rows = [json.loads(line) for line in box.run("blame", "a.py", "--json").out.splitlines()]
    assert rows[0] == {"line": 1, "text": "def total(items):", "turn": None, "prompt": None}
    assert rows[3] == {"line": 4, "text": "    return round(amount)", "turn": box.turn, "prompt": "second"}
    assert "first" in box.run("blame", "a.py").out.splitlines()[1]


@pytest.mark.parametrize(
    "person, name, expected",
    [
        ("sed -i '1i import math' a.py", "a.py", [None, None, "first", None, "second"]),
        ("sed -i s/round/int/ a.py", "a.py", [None, "first", None, None]),
        ("sed -i 's/,start/, start/' a.py", "a.py", [None, "first", None, "second"]),
        ("git mv a.py b.py", "b.py", [None, "first", None, "second"]),
    ],
    ids=["added", "changed", "formatted", "renamed"],
)
def test_blame_after_the_persons_work(box, person, name, expected):
    box.shell(person)
    assert prompts(box, name) == expected


def test_blame_after_a_stash_and_its_pop_and_after_an_undo(box):
    box.prompt("third")
    box.tool_bash("git stash -q")
    box.tool_bash("git stash pop -q")
    box.prompt("fourth")
    box.tool_edit("a.py", "sum(items,start=0)", "len(items)")
    box.undo()
    assert prompts(box) == [None, "first", None, "second"]


def test_log_gives_the_changes_behind_a_line(box):
    box.prompt("third")
    box.tool_edit("a.py", "round", "int")
    assert [card["prompt"] for card in box.log("a.py:4")] == ["second", "third"]
    assert changed_lines(box.log("a.py:2")[0])[0] == "-    amount = 0"
    assert "No prompt" in box.run("log", "a.py:1").err and "4 lines" in box.run("log", "a.py:9", status=1).err


def test_show_by_time_prompt_and_change(box):
    present = box.read("a.py")
    moment = datetime.now().isoformat()
    time.sleep(0.05)
    box.write("a.py", b"\xff\0later")
    assert box.run("show", "a.py").stdout == b"\xff\0later"
    assert box.run("show", "a.py", "--at", moment).out == present
    assert box.run("show", "a.py", "--before", box.turns()[1]["id"]).out == CODE
    assert box.run("show", "a.py", "--before", box.log()[1]["id"]).out == present.replace("round(amount)", "amount")


def test_show_gives_a_deleted_files_last_text(box):
    present = box.read("a.py")
    box.tool_bash("rm a.py")
    assert box.run("show", "a.py").out == present
    assert "nothing is recorded" in box.run("show", "never.py", status=1).err
