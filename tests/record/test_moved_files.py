"""Files that a command moves or uncovers. An undo must never destroy the only copy of one."""

import time

import pytest


def settled(box):
    time.sleep(0.05)  # So that the files are surely older than the command.
    return box.tree()


def undo_is_refused(box, *arguments):
    before = box.tree()
    return box.run("undo", "--yes", *arguments, status=None).returncode == 1 and box.tree() == before


def test_a_move_of_a_bulky_folder(box):
    box.prelude = "hooks.BULKY_FILES = 2"
    box.commit({".gitignore": "photos/\n", **{f"photos/{number}": f"{number}\n" for number in range(3)}})
    before = settled(box)
    box.tool_script("mv photos images")
    box.restore()
    assert box.tree() == before


@pytest.mark.parametrize("move", ["mv ignored/x x", "mv ignored here"])
def test_a_move_by_a_script_from_an_ignored_folder(box, move):
    box.commit({".gitignore": "ignored/\n", "script": move, "ignored/x": "the only copy\n"})
    before = settled(box)
    box.tool_bash("sh script")
    box.undo()
    assert box.tree() == before


def test_a_move_that_leaves_a_link_behind(box):
    box.commit({"d/tracked": "one\n"})
    box.write("d/untracked", "two\n")
    before = settled(box)
    box.tool_bash("mv d lib && ln -s lib d")
    box.undo("--turn")
    assert box.tree() == before


def test_an_old_edit_that_git_only_now_shows(box):
    box.commit({"config": "theirs\n", "script": "git update-index --no-skip-worktree config"})
    box.git("update-index", "--skip-worktree", "config")
    box.write("config", "mine\n")
    settled(box)
    box.tool_bash("sh script")
    assert undo_is_refused(box)


@pytest.mark.parametrize("command", ["mv a b", "sh script", "cp -p a b", "cp -a d e", "tar cf - d/c | tar xf - -C e2"])
def test_an_ordinary_move_or_copy_is_certain_and_is_undone(box, command):
    box.commit({"a": "one\n", "d/c": "two\n", "e2/keep": "", "script": "mv d e"})
    before = settled(box)
    box.tool_bash(command)
    assert box.tree() != before
    box.run("undo", "--turn", "--yes")
    assert box.tree() == before


def test_a_new_work_tree_is_one_card_that_leaves_it_to_git(box):
    box.commit({"a": "one\n", "b": "two\n"})
    box.tool_bash("git worktree add -q trees/x")
    assert ["work tree was added" in card["notes"][0] for card in box.log()] == [True] and undo_is_refused(box)
