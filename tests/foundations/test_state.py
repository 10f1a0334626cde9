"""Stored state of the wrong shape counts as lost, and heals."""

import json

import pytest

import agentdoc_hooks as hooks

WRONG = [7, "text", [7], {"x": 7}, {"x": {"origin": 7}}, {"x": [[]]}]


def damage(box, wrong, depth):
    """Put a wrong value in place of each field, at one depth, of every JSON text that is stored."""

    def damaged(value, depth):
        if depth and isinstance(value, dict):
            return {key: damaged(inner, depth - 1) for key, inner in value.items()}
        return value if depth else wrong

    for table, column in [("state", "value"), *(("call", name) for name in ("reach", "life", "intent", "excerpt"))]:
        for row, text in box.sql(f"SELECT rowid, {column} FROM {table} WHERE {column} != ''"):
            spoiled = json.dumps(damaged(json.loads(text), depth))
            box.sql(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", spoiled, row)


@pytest.mark.parametrize("wrong", WRONG, ids=json.dumps)
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_recording_the_budget_and_pruning_go_on(box, wrong, depth):
    box.commit({"a": "one\n"})
    box.tool_edit("a", "one", "two")
    box.send("SessionStart")
    box.begin("Bash", {"command": "make"})
    damage(box, wrong, depth)
    box.send("SessionStart")
    box.prompt()
    box.tool_bash("echo three >> a").batch()
    assert "yellow" in box.tool_write("b", "x\n" * 500).reply["additionalContext"]
    assert [card["added"] for card in box.log()][-2:] == [1, 500]


@pytest.mark.parametrize("wrong", WRONG, ids=json.dumps)
def test_a_followed_document_is_still_reported(box, wrong):
    box.run("doc", "new", "chat.md")
    box.prompt()
    damage(box, wrong, 3)
    box.run("doc", "add", "chat.md")
    box.write("chat.md", box.read("chat.md") + "\nWhy is the sky blue?\n")
    assert "Why is the sky blue?" in box.prompt()["additionalContext"]


def test_each_kind_of_state_declares_a_key_of_its_own():
    keys = [vars(kind).get("key") for kind in hooks.Stored.__subclasses__()]
    assert all(keys) and len(keys) == len(set(keys))
    assert [kind for kind in hooks.Stored.__subclasses__() if {"key", "lifetime"} & {*kind.shapes}] == []


def test_the_documents_of_a_project_follow_it_when_it_moves(box):
    box.commit({"a": "one\n"})
    box.run("doc", "new", "plan.md")
    box.prompt()
    box.send("Stop")
    box.project = box.project.rename(box.root / "renamed")
    assert "plan.md" in box.run("doc", "list").out
    assert "additionalContext" not in box.prompt()
    box.write("plan.md", box.read("plan.md") + "\nWhy is the sky blue?\n")
    assert "Why is the sky blue?" in box.prompt()["additionalContext"]
