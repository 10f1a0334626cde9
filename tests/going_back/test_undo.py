import json
import os
import random
import shutil

import pytest

LINES = "".join(f"line {number}\n" for number in range(20))


def test_it_previews_and_asks(box):
    box.write("a", "one\n")
    box.tool_edit("a", "one", "two")
    assert "-two\n+one" in box.run("undo", stdin="n\n", status=1).out and box.read("a") == "two\n"
    box.run("undo", status=1)
    box.run("undo", stdin="y\n")
    assert box.read("a") == "one\n"


def test_an_undo_is_recorded_and_can_be_undone(box):
    box.write("a", "one\n")
    box.tool_edit("a", "one", "two")
    box.run("undo", "--yes")
    edit, undo = box.log()
    assert undo["tool"] == "undo" and "nothing to undo" in box.run("undo", "--yes", status=1).err
    box.run("undo", "--yes", edit["id"], status=1)
    box.run("undo", "--yes", undo["id"])
    assert box.read("a") == "two\n"
    box.run("undo", "--yes")
    assert box.read("a") == "one\n"


@pytest.mark.parametrize("seed", range(5))
def test_repeating_it_walks_back_through_every_state(box, seed):
    rng, names = random.Random(seed), ["a", "b c", "d/e"]
    box.commit({"a": b"\xef\xbb\xbfa\r\n", "d/e": b"\0\xff"})
    (box.project / "a").chmod(0o750)
    states = [box.tree()]
    while len(states) < 7:
        name, content = rng.choice(names), rng.randbytes(5)
        command = rng.choice(["echo x >> '{}'", "rm -f '{}'", "chmod 600 '{}'", None, None])
        box.tool_bash(command.format(name)) if command else box.tool_write(name, content, agent_id="helper")
        states += [box.tree()] * (box.tree() != states[-1])
    for state in reversed(states[:-1]):
        box.run("undo", "--yes")
        assert box.tree() == state


def test_a_symlink_comes_back_as_one(box):
    (box.project / "link").symlink_to(box.write("target", "one\n"))
    box.tool_bash("sed -i s/one/1/ link")
    box.run("undo", "--yes")
    assert os.readlink(box.project / "link") == str(box.project / "target") and box.read("target") == "one\n"


def test_later_work_elsewhere_in_the_file_is_kept(box):
    box.write("a", LINES)
    box.tool_edit("a", "line 5\n", "five\n")
    box.write("a", "mine\n" + box.read("a").replace("line 9", "nine")).chmod(0o700)
    box.run("undo", "--yes")
    assert box.read("a") == "mine\n" + LINES.replace("line 9", "nine") and box.tree()["a"][1] & 0o777 == 0o700


@pytest.mark.parametrize(
    "command, later", [("sed -i s/5/five/ a", "other\n"), ("echo new > b", "new\nmine\n"), ("rm a", "mine\n")]
)
def test_later_work_is_never_discarded(box, command, later):
    box.write("a", LINES)
    box.tool_bash(command)
    path = box.write(command[-1], later)
    assert "has changed since" in box.run("undo", "--yes", status=1).err and box.read(path) == later


def test_a_change_that_was_reversed_by_hand_does_not_bar_the_way(box):
    box.tool_write("a", "one\n")
    box.tool_write("b", "one\n")
    (box.project / "b").unlink()
    said = box.run("undo", "--yes").out
    assert "reversed already" in said and "restore --at" in said
    box.run("undo", "--yes")
    assert box.tree() == {}


def test_a_turn_goes_back_together_or_not_at_all(box):
    box.prompt("first")
    box.tool_write("a", LINES)
    before = box.tree()
    box.prompt("second")
    box.tool_edit("a", "line 1\n", "one\n")
    box.tool_bash("sed -i s/one/1/ a; echo new > b")
    after = box.tree()
    box.write("b", "mine\n")
    box.run("undo", "--turn", "--yes", status=1)
    assert box.tree()["a"] == after["a"]
    box.write("b", "new\n")
    box.run("undo", "--turn", "--yes")
    assert box.tree() == before
    box.run("undo", "--turn", "--yes", box.log()[-1]["id"])
    assert box.tree() == after
    box.run("undo", "--turn", "--yes")
    box.run("undo", "--turn", "--yes")
    assert box.tree() == {}


def test_an_uncertain_change_needs_its_id(box):
    call = box.begin("Bash", {"command": "make"})
    box.wait(3)
    box.write("a", "one\n")
    call.end()
    identifier = box.log()[0]["id"]
    for arguments in ([], ["--turn"]):
        assert f"undo {identifier}" in box.run("undo", "--yes", *arguments, status=1).err
    box.run("undo", "--yes", identifier)
    assert box.tree() == {}


@pytest.mark.parametrize("name, reason", [("a.vault", "secret"), ("a", "pruned")])
def test_a_change_with_no_stored_text_is_refused_with_the_reason(box, name, reason):
    box.configure(record={"secrets": ["*.vault"]})
    box.write(name, "a")
    box.tool_edit(name, "a", "b")
    shutil.rmtree(box.cache, ignore_errors=True)
    assert reason in box.run("undo", "--yes", status=1).err and box.read(name) == "b"


def test_an_undo_that_the_agent_runs_is_recorded_once(box):
    box.tool_write("a", "one\n")
    call = box.begin("Bash", {"command": "agentdoc-hooks undo --yes"})
    box.run("undo", "--yes")
    call.end()
    assert [card["tool"] for card in box.log()] == ["Write", "undo"]


def test_stats(box):
    box.tool_write("a", "one\n")
    box.tool_bash("echo two >> a")
    box.run("undo", "--yes")
    counts = json.loads(box.run("stats", "--json").out)
    assert (counts["changes"], counts["bash_changes"], counts["undone"], counts["edits_repaired"]) == (2, 1, 1, 0)
    assert "Changes recorded   2 (1 through Bash, 1 undone)" in box.run("stats").out


def test_the_preview_names_another_work_tree_and_a_refusal_the_way_on(box):
    box.commit({"a": "one\n"})
    box.git("worktree", "add", "-q", box.root / "other")
    box.tool_edit(box.root / "other/a", "one", "two", cwd=str(box.root / "other"))
    assert "[other:" in box.run("undo", stdin="n\n", status=1).out
    box.git("worktree", "remove", "--force", box.root / "other")
    refusal = box.run("undo", "--yes", status=1).err
    assert "other/a is gone" in refusal and "undone by ID" in refusal
