"""Claude Code's sandbox: its mount points are no changes, and our commands cope with a read-only store."""

import json
import os
import shutil
import time

import pytest
from client import bash, write
from resident import doors, processes_of, wait_until


@pytest.fixture
def ours(box, client):
    """Turn the sandbox on, and return the command that runs us."""
    works = (
        all(map(shutil.which, ("bwrap", "socat"))) and not box.spawn(["bwrap", "--bind", "/", "/", "true"]).returncode
    )
    if not works:
        pytest.skip("the sandbox needs socat, and a bubblewrap that may make namespaces")
    settings = json.loads(box.read(box.claude / "settings.json"))
    sandbox = {"enabled": True, "enableWeakerNestedSandbox": True}
    box.write(box.claude / "settings.json", json.dumps({**settings, "sandbox": sandbox}))
    box.commit({"a": "one\n", ".claude/agentdoc.json": '{"budget": {"mode": "enforce"}}'})
    box.git("checkout", "-qb", "work")
    return f"python3 {box.claude}/hooks/agentdoc_hooks.py"


def test_mount_points_give_no_card_and_do_not_count(box, client, ours):
    def once_they_are_there():
        end = time.monotonic() + 20
        while not os.path.exists(box.project / ".bashrc"):
            assert time.monotonic() < end
            time.sleep(0.05)
        return write(box.project / "new", "x\n")

    server = bash("until [ -e stop ]; do sleep 0.1; done", run_in_background=True)
    model = client.play(server, once_they_are_there, bash(f"{ours} budget; touch stop; sleep 1"))
    assert "GREEN  1 file and 1 line" in model.after(3)
    assert box.names(card["path"] for card in box.log()) == ["new", "stop"]


def test_each_command_finishes_or_refuses_before_it_changes_anything(box, client, ours):
    box.configure(budget={"reviewer": "echo approve"})
    patch = r"printf '@@\n-two\n+three\n' | "
    commands = ["budget review --files 20 --loc 900 --why big", "doc new plan.md", "undo --yes a", "apply a --key k"]
    steps = [bash(f"{patch}{ours} {command}; echo status $?") for command in commands]
    model = client.play(bash("echo two > a"), *steps)
    assert [model.after(step).partition("status ")[2][:1] for step in range(2, 6)] == ["0", "0", "1", "1"]
    assert box.read("a") == "two\n" and "own terminal" in model.after(4)
    assert json.loads(box.run("budget", "--json").out)["limits"]["green"] == {"files": 20, "loc": 900}
    assert "plan.md" in box.run("doc", "list").out


def test_without_the_bridge_a_worker_serves_and_nothing_of_ours_outlasts_the_client(box, client, ours):
    shutil.rmtree(box.claude / "skills")
    model = client.play(
        lambda: wait_until(lambda: doors(box)) and bash("echo two > a"),
        bash(f"for door in {box.cache}/.doors/*; do touch $door/busy; done"),
        write(box.project / "new", "x\n"),
    )
    assert "Read-only file system" in model.after(2)
    wait_until(lambda: not processes_of(box) and not doors(box))
    assert box.names(card["path"] for card in box.log()) == ["a", "new"]
