"""Git's changes are shown wherever files' are, and a rename is one change."""

import json

import pytest
from releases import release

CODE = "".join(f"value_{number} = compute({number})\n" for number in range(30))


@pytest.fixture(autouse=True)
def project(box):
    box.commit({"a.py": CODE})
    box.shell("git branch feature; echo idea >> a.py; git stash push -qm 'an idea'")


def review(box):
    return [json.loads(line) for line in box.run("review", "--json").out.splitlines()]


def test_a_commit_a_deleted_branch_and_a_dropped_stash_get_a_line(box):
    box.prompt()
    box.tool_bash("git commit -q --allow-empty -m 'Tidy up'; git branch -D feature; git stash drop")
    for command in ("log", "log --stat", "turns", "review", "log --deleted"):
        shown = box.run(*command.split()).out
        assert "branch feature deleted" in shown and 'stash dropped: "On main: an idea"' in shown
        assert ("Tidy up, on branch main" in shown) == (command != "log --deleted")
    assert box.log() == [] and len(box.turns()[0]["git"]) == 3
    (line,) = (line for line in box.run("log").out.splitlines() if "feature" in line)
    assert "feature" in box.run("log", line.split()[-1]).out
    box.undo(line.split()[-1])
    assert box.git("branch", "--list", "feature") and "feature" not in box.run("log", "--deleted").out
    box.run("review", "keep")
    assert box.run("review").out == "Nothing is new since you last looked.\n"


@pytest.mark.parametrize("later", ["true", "sed -i s/value_20/later/ new.py"])
def test_the_persons_commit_marks_its_lines_as_seen_whatever_they_edited_first(box, later):
    box.prompt()
    box.tool_write("new.py", CODE)
    box.shell(f"sed -i s/value_3/mine/ new.py; git add -A; git commit -qm mine; {later}")
    assert review(box) == []


def test_what_was_committed_before_an_upgrade_from_format_1_is_not_new(box):
    with release(box, "0.2.0"):
        box.prompt()
        box.tool_write("new.py", CODE)
        box.shell("git add -A; git commit -qm mine")
        box.tool_edit("new.py", "value_7", "seven")
    assert [(file["added"], file["removed"]) for file in review(box)] == [(1, 1)]


def test_a_doubt_belongs_to_its_own_lines(box):
    box.prompt()
    box.tool_edit("a.py", "value_1 ", "one ")
    box.tool_script("sed -i s/value_25/late/ a.py", after=3)
    assert "uncertain" in str(review(box)[0]["notes"])
    box.run("review", "keep", "a.py", "--hunk", "2")
    assert review(box)[0]["notes"] == []


@pytest.mark.parametrize("action", ["keep", "drop"])
def test_a_rename_is_one_change(box, action):
    box.prompt()
    box.tool_bash("mv a.py b.py; echo more >> b.py")
    assert box.run("log", "--stat").out.count("●") == 1 and "b.py +1 -0 renamed" in box.run("log").out
    assert [(file["kind"], file["added"], file["notes"]) for file in review(box)] == [
        ("renamed", 1, ["renamed from a.py"])
    ]
    box.run("review", action, "b.py", "--yes")
    assert review(box) == [] and (box.project / "a.py").exists() == (action == "drop")
