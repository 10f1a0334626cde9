"""Stored state of the wrong shape counts as lost, and heals."""

import json

import pytest

import agentdoc_hooks as hooks

WRONG = [7, "text", [7], {"x": 7}, {"x": {"origin": 7}}, {"x": [[]]}]


def damage(folder, wrong, depth):
    """Put a wrong value in place of each field, at one depth, of every JSON file."""

    def damaged(value, depth):
        if depth and isinstance(value, dict):
            return {key: damaged(inner, depth - 1) for key, inner in value.items()}
        return value if depth else wrong

    paths = list(folder.rglob("*.json"))
    assert paths
    for path in paths:
        path.write_text(json.dumps(damaged(json.loads(path.read_text()), depth)))


@pytest.mark.parametrize("wrong", WRONG, ids=json.dumps)
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_recording_the_budget_and_pruning_go_on(box, wrong, depth):
    box.commit({"a": "one\n"})
    box.tool_edit("a", "one", "two")
    box.send("SessionStart")
    box.begin("Bash", {"command": "make"})
    damage(box.state, wrong, depth)
    box.send("SessionStart")
    box.prompt()
    box.tool_bash("echo three >> a").batch()
    assert "yellow" in box.tool_write("b", "x\n" * 500).reply["additionalContext"]
    assert [card["added"] for card in box.log()] == [1, 500]


@pytest.mark.parametrize("wrong", WRONG, ids=json.dumps)
def test_a_followed_document_is_still_reported(box, wrong):
    box.run("doc", "new", "chat.md")
    box.prompt()
    damage(box.state / "sessions", wrong, 1)
    damage(box.state / "documents", wrong, 3)
    box.run("doc", "add", "chat.md")
    box.write("chat.md", box.read("chat.md") + "\nWhy is the sky blue?\n")
    assert "Why is the sky blue?" in box.prompt()["additionalContext"]


def test_history_can_be_read_twice(box):
    box.tool_write("a", "one\n")
    history = hooks.History(hooks.Context(box.env, str(box.project)), str(box.project))
    assert [entry.name for entry in history.entries()] == [entry.name for entry in history.entries()] == ["a"]
