"""Recording, in the real client."""

import json

import client as real
import pytest
from client import bash, edit, read, subagent, use, write
from sandbox import PAYLOADS, changed_lines

NOTEBOOK = {
    "cells": [{"cell_type": "code", "id": "c1", "metadata": {}, "source": ["x = 1\n", "y = 2"], "outputs": []}],
    "metadata": {},
    "nbformat": 4,
    "nbformat_minor": 5,
}


def test_each_kind_of_edit_arrives_in_log_and_the_model_hears_nothing(box, client):
    text, notebook = box.project / "é a.txt", box.write("n.ipynb", json.dumps(NOTEBOOK))
    model = client.play(
        write(text, "one\ntwo\n"),
        edit(text, "two", "2"),
        read(notebook),
        use("NotebookEdit", notebook_path=notebook, cell_id="c1", new_source="x = 3\ny = 2"),
        subagent(),
        edit(text, "one", "1"),
        "finished",
        write(box.project / "server.pem", "hunter2\n"),
    )
    assert [(card["tool"], card["agent"], card["kind"], changed_lines(card)) for card in box.log()] == [
        ("Write", None, "created", ["+one", "+two"]),
        ("Edit", None, "modified", ["-two", "+2"]),
        ("NotebookEdit", None, "modified", ["-x = 1", "+x = 3"]),
        ("Edit", "general-purpose", "modified", ["-one", "+1"]),
        ("Write", None, "secret", []),
    ]
    assert box.read(text) == "1\n2\n" and b"hunter2" not in box.stored()
    assert "agentdoc" not in model.everything() and model.shown() == ""


def test_a_vendored_copy_beside_the_users_doubles_nothing(box, client):
    box.install("--project")
    client.trust_project()
    model = client.play(write(box.project / "a.txt", "a\n"))
    assert sum(line.get("hook_name") == "SessionStart:startup" and "outcome" in line for line in model.output) == 2
    assert [record["hook_event_name"] for record in box.records()] == ["SessionStart", "PreToolUse", "PostToolUse"]


def test_uninstalling_in_mid_session_blocks_nothing(box, client):
    big = "line\n" * 100_000
    client.play(lambda: box.run("uninstall") and write(box.project / "a.txt", big))
    assert box.read("a.txt") == big


def test_a_call_that_another_hook_denies_leaves_no_copy(box, client):
    deny = {"matcher": "Write", "hooks": [{"type": "command", "command": f"echo '{json.dumps(DENIAL)}'"}]}
    box.write(".claude/settings.json", json.dumps({"hooks": {"PreToolUse": [deny]}}))
    assert "not today" in client.play(write(box.project / "a.txt", "a\n")).after(1)
    assert box.log() == [] and list(box.cache.glob("*/toolu*")) == []


DENIAL = {
    "hookSpecificOutput": {
        "hookEventName": "PreToolUse",
        "permissionDecision": "deny",
        "permissionDecisionReason": "not today",
    }
}


@pytest.mark.parametrize("pause", [0, 0.5])
def test_a_formatter_hook_that_races_ours_leaves_a_whole_history(box, client, pause):
    formatter = {"type": "command", "command": f"cat >/dev/null; sleep {pause}; sed -i 's/ *= */ = /' a.py"}
    settings = {"hooks": {"PostToolUse": [{"matcher": "Edit", "hooks": [formatter]}]}}
    box.commit({".claude/settings.json": json.dumps(settings), "a.py": "x = 1\ny = 1\n"})
    before, path = box.tree(), box.project / "a.py"
    client.play(read(path), edit(path, "x = 1", "x=2"), edit(path, "y = 1", "y=2"))
    assert changed_lines(box.log("--net")[0]) == ["-x = 1", "-y = 1", "+x = 2", "+y = 2"]
    assert "something else" not in str(box.log()) and (not pause or str(box.log()).count("formatter hook") == 2)
    box.run("undo", "--turn", "--yes")
    assert box.tree() == before


def test_the_payload_fixtures_are_what_the_client_sends(box, client_binary):
    dump = [{"hooks": [{"type": "command", "command": f"(cat; echo) >> {box.root}/sent"}]}]
    box.write(box.claude / "settings.json", json.dumps({"hooks": {name.split()[0]: dump for name in PAYLOADS}}))
    text, notebook = box.project / "a.txt", box.write("n.ipynb", json.dumps(NOTEBOOK))
    change_cell = use("NotebookEdit", notebook_path=notebook, cell_id="c1", new_source="x")
    steps = [write(text, "a"), edit(text, "a", "b"), read(notebook), change_cell, bash("true"), bash("exit 3")]
    real.Client(box, client_binary).play(*steps)
    sent = [json.loads(line) for line in box.read(box.root / "sent").split("\n") if line]
    sent = {f"{payload['hook_event_name']} {payload.get('tool_name', '')}".strip(): payload for payload in sent}
    for name, fixture in PAYLOADS.items():
        assert all(type(sent[name].get(key)) is type(value) for key, value in fixture.items()), name
