"""Where checkpoints look, and whose a change is when the session or the machine does something unusual."""

import json
import os
import subprocess
import time

import pytest
from sandbox import LONG, UNPRIVILEGED, changed_lines, days_later

NO_FINISHER = "hooks.start_finisher = lambda *_: None\n"
# A clock that stands still while other processes have the cores.
OWN_TIME_ONLY = "hooks.time.monotonic = hooks.time.process_time\n"
NO_TIME = NO_FINISHER + "hooks.CHECKPOINT_SECONDS = hooks.COPY_SECONDS = hooks.HOLD_SECONDS = -1\n"


def second_repository(box, **settings):
    other = box.root / "library"
    box.write(other / "lib.py", "library\n")
    box.write(other / ".claude/agentdoc.json", json.dumps(settings))
    box.shell("git init -q; git add -A; git commit -qm first", cwd=other)
    return other


def add_folder(box, folder):
    line = {"type": "attachment", "attachment": {"snapshot": {"additionalWorkingDirectories": [str(folder)]}}}
    box.write(box.root / "chat.jsonl", json.dumps(line) + "\n")


@pytest.mark.parametrize("count", [3000, pytest.param(30_000, marks=pytest.mark.long)])
def test_the_persons_edit_beside_a_huge_unpacking_is_what_comes_back(box, count):
    box.real_limits = ["CHECKPOINT_SECONDS", "COPY_SECONDS", "HOLD_SECONDS", "CHECK_SECONDS"]
    box.prelude = NO_FINISHER + OWN_TIME_ONLY + "hooks.CHECKPOINT_SECONDS = 0.1\n" * (count < 10_000)
    box.configure(budget={"mode": "off"})  # Git may not count so many files in time.
    box.commit({"a.py": "first\n"})
    box.prompt()
    box.send("Stop")
    box.fill({f"archive/{number // 100}/{number}": f"item {number}\n" for number in range(count)})
    box.fill({"a.py": "the person's edit\n", "notes.txt": "new notes\n"})
    box.prompt()
    box.tool_script("echo wreck > a.py; rm notes.txt")
    box.send("Stop")
    assert box.names(box.restore()["restored"]) == ["a.py", "notes.txt"]
    assert (box.read("a.py"), box.read("notes.txt")) == ("the person's edit\n", "new notes\n")


def test_what_was_not_seen_in_time_is_named_and_left(box):
    box.commit({"a.py": "first\n"})
    box.prompt()
    box.send("Stop")
    box.write("a.py", "the person's edit\n")
    box.prelude = NO_TIME
    box.prompt()
    call = box.begin("Bash", {"command": "make"})
    box.prelude = ""
    box.write("a.py", "wreck\n")
    call.end()
    assert box.names(left["path"] for left in box.restore(status=1)["left"]) == [".", "a.py"]
    assert box.read("a.py") == "wreck\n"


@pytest.mark.parametrize("script", ["mv src lib", "rm -r src"])
def test_a_turn_whose_last_look_runs_out_of_time_is_not_lost(box, script):
    box.fill({f"src/{number}": f"item {number}\n" for number in range(1500 if LONG else 150)})
    before = box.picture()
    box.prompt()
    call = box.begin("Bash", {"command": "make"})
    box.shell(script)
    box.prelude += NO_TIME
    call.end()
    box.send("Stop")
    box.prelude = ""
    box.restore()
    assert box.picture() == before


@pytest.mark.parametrize("folder", [".jj", ".hg", ".svn", ".sl"])
def test_another_version_control_systems_folder_is_left_alone(box, folder):
    box.commit({"a": "one\n"})
    box.write(f"{folder}/head", "first\n")
    box.prompt()
    box.tool_script(f"echo two > a; echo second > {folder}/head; echo new > {folder}/operation")
    assert box.names(box.restore()["restored"]) == ["a"]
    assert (box.read(f"{folder}/head"), box.read(f"{folder}/operation")) == ("second\n", "new\n")


def test_the_shell_commands_of_a_skill_are_the_agents(box):
    box.write("a", "one\n")
    box.prompt()
    box.tool_script("echo two > a", tool="Skill")
    assert [(card["tool"], card["uncertain"]) for card in box.log()] == [("Skill", False)]


def test_an_added_folder_is_covered_under_its_own_settings(box):
    other = second_repository(box, record={"secrets": ["vault.txt"]})
    box.write(other / "vault.txt", "never to be stored\n")
    add_folder(box, other)
    box.prompt()
    box.tool_script(f"echo wreck > {other}/lib.py")
    box.restore()
    assert box.read(other / "lib.py") == "library\n" and b"never to be stored" not in box.stored()


def test_after_a_move_to_another_repository_its_settings_hold(box):
    other = second_repository(box, record={"secrets": ["vault.txt"]}, budget={"red": {"loc": 5}})
    box.write(other / "vault.txt", "never to be stored\n")
    box.env["CLAUDE_PROJECT_DIR"] = str(box.project)
    box.prompt()
    box.project = other
    box.prompt()
    box.tool_script("echo wreck > lib.py")
    call = box.begin("Write", {"file_path": str(other / "new.py"), "content": "line\n" * 10})
    assert call.reply["permissionDecision"] == "deny" and b"never to be stored" not in box.stored()
    box.restore()
    assert box.read("lib.py") == "library\n"


def test_in_a_tree_that_is_too_large_to_walk_a_named_folder_is_recorded(box):
    box.prelude = NO_FINISHER + "hooks.MAX_TREE_FILES = 50"
    box.fill({f"{folder}/{number}": f"{folder} {number}\n" for folder in "abcs" for number in range(40)})
    before = box.picture()
    assert "only named files" in box.prompt()["systemMessage"]
    box.tool_bash("rm -rf s")
    box.restore()
    assert box.picture() == before


def test_ignored_files_stay_out_where_git_refuses_the_repository(box):
    box.configure(record={"ignored": False})
    box.commit({".gitignore": "private/\n", "a": "one\n"})
    box.write("private/diary", "not for the store\n")
    box.env["GIT_TEST_ASSUME_DIFFERENT_OWNER"] = "1"
    box.configure(record={"ignored": False}, budget={"mode": "off"})
    assert "dubious ownership" in box.spawn(["git", "status"]).err
    box.prompt()
    box.tool_script("echo two > a")
    assert b"not for the store" not in box.stored() and changed_lines(box.log()[0]) == ["-one", "+two"]


def test_edits_after_the_client_was_killed_are_the_persons(box):
    box.fill({"a": "one\n", "b": "one\n"})
    with subprocess.Popen(["sleep", "60"]) as client:
        box.env["CLAUDE_PID"] = str(client.pid)
        box.prompt()
        box.begin("Bash", {"command": "make"})
        box.write("a", "the agent's\n")
        client.kill()
    time.sleep(2.1)  # A call whose client has died is taken to have lasted its first two seconds.
    box.write("b", "the person's\n")
    assert box.names(box.restore()["restored"]) == ["a"] and box.read("b") == "the person's\n"


def test_a_clock_that_is_set_back_does_not_reorder_turns(box):
    box.write("a", "0\n")
    for number, days in enumerate([0, -2, -4], 1):
        box.prelude = days_later(days)
        box.prompt(f"prompt {number}")
        box.tool_write("a", f"{number}\n")
        box.send("Stop")
    assert [turn["prompt"] for turn in box.turns()] == ["prompt 3", "prompt 2", "prompt 1"]
    box.restore()
    assert box.read("a") == "2\n"


@pytest.mark.parametrize("in_git", [True, False])
def test_history_follows_a_renamed_project(box, in_git):
    box.fill({"a": "one\n", "b": "kept\n"})
    if in_git:
        box.commit()
    box.prompt("change it")
    box.tool_bash("echo two > a")
    box.send("Stop")
    box.project = box.project.rename(box.root / "renamed")
    assert [turn["prompt"] for turn in box.turns()] == ["change it"]
    box.restore()
    assert box.read("a") == "one\n" and not (box.root / "project").exists()


def test_outside_git_the_budget_counts_every_file(box):
    box.prompt()
    box.tool_script("for n in $(seq 300); do echo line > $n.txt; done")
    tally = json.loads(box.run("budget", "--json", status=None).out)
    assert (tally["files"], tally["loc"]) == (300, 300)


def test_a_folder_that_cannot_be_read_holds_up_no_other(box):
    box.prelude = UNPRIVILEGED
    box.fill({"shut/a": "one\n", "b": "one\n"})
    os.chmod(box.project / "shut", 0)
    box.prompt()
    box.tool_script("echo two > b")
    assert box.names(box.restore()["restored"]) == ["b"]
