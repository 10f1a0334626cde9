"""A command that destroys something passes only once that is shown to be safe. Else the person is asked, and why."""

import contextlib
import sqlite3

import pytest
from worker import served_by_worker

import agentdoc_hooks as hooks

NO_FINISHER = "hooks.start_finisher = lambda *_: None\n"
SLOW_GIT = """
import signal
real_output = hooks.Job.output
def output(job):
    if "diff-index" in job.argv and signal.getitimer(signal.ITIMER_REAL)[0] and hooks.SLOW:
        signal.raise_signal(signal.SIGALRM)
    return real_output(job)
hooks.SLOW = sys.argv[1] not in ("restore", "log")
hooks.Job.output = output
"""


@pytest.fixture
def box(rough_box):
    box = rough_box
    box.commit({"src/a.py": "a\n", "notes": "notes\n", ".gitignore": ".env\nnode_modules/\n"})
    box.fill({".env": "KEY=made-up\n", "node_modules/x/y": "y\n", box.root / "letter": "letter\n"})
    box.fill({box.root / f"photos/{number // 10}/{number}": f"{number}\n" for number in range(60)})
    box.prelude = NO_FINISHER
    box.prompt()
    return box


def question(box, command):
    """Send the event, and have the person say no."""
    call = box.begin("Bash", {"command": command})
    call.batch("Permission to use Bash has been denied.")
    assert call.reply.get("permissionDecision", "ask") == "ask"
    return call.reply.get("permissionDecisionReason", "")


@pytest.mark.parametrize(
    "prelude, cause",
    [
        ("hooks.MAX_FOUND_IN_A_HOOK = 20", "more files than can be held"),
        ("hooks.CHECKPOINT_SECONDS = hooks.HOLD_SECONDS = hooks.COPY_SECONDS = 1e-9", "no time"),
        ("def late(*_): raise hooks.OutOfTime()\nhooks.copy_files = late", "time ran out"),
        ("hooks.scan_disk = None", "this program has a fault (TypeError)"),
        ("hooks.is_placeholder = lambda status: status.st_size == 3", "only in the cloud"),
    ],
)
@pytest.mark.parametrize("command", ["rm -rf ../photos", "rm ../photos/*/*"])
def test_whatever_keeps_a_hold_from_being_whole_ends_in_the_question(box, command, prelude, cause):
    box.prelude += prelude
    asked = question(box, command)
    assert cause in asked and "photos" in asked


def test_what_was_held_before_the_limit_comes_back_after_a_yes(box):
    box.prelude += "hooks.MAX_FOUND_IN_A_HOOK = 40; hooks.QUICK_COPY_FILES = 5"
    call = box.tool_bash("rm -rf ../photos")
    assert call.reply["permissionDecision"] == "ask" and "cannot be brought back" in call.result["systemMessage"]
    outcome = box.restore(status=1)
    assert len(outcome["restored"]) >= 30 and outcome["left"]


@pytest.mark.parametrize(
    "command, cause",
    [
        ("rm -rf {home}", "your home folder"),
        ("rm -rf {home}/Documents {home}/.claude", "own hooks go with it"),
        ("mv {home}/.claude {home}/old", "own hooks go with it"),
        ("rm {home}/.claude/settings.json", "own hooks go with it"),
        ("rm -rf {home}/.c*", "the store"),
    ],
)
def test_what_no_hold_can_make_safe_is_asked_about_with_no_look_into_it(box, command, cause):
    box.install()
    box.write(box.home / ".claude/projects/chat", "chat\n")
    box.prelude += "real = hooks.statuses_in\nhooks.statuses_in = lambda at: 1 / 0 if '.claude' in at else real(at)"
    assert cause in question(box, command.format(home=box.home)) and box.errors() == ""


def test_the_root_of_a_disk_is_vital():
    assert "root of a disk" in hooks.why_vital("/", hooks.Effect.DELETES, hooks.Vitals("", [], [], []))


def test_rewriting_the_clients_settings_brings_no_question(box):
    box.install()
    assert question(box, f"jq . x > new && mv new {box.claude}/settings.json") == ""


@pytest.mark.parametrize("has_worker", [False, True], ids=["launcher", "worker"])
def test_with_a_locked_database_only_what_is_copied_already_may_go(box, has_worker):
    box.prelude += "hooks.BUSY_SECONDS = 0.05"
    with contextlib.ExitStack() as stack:
        stack.enter_context(served_by_worker(box) if has_worker else contextlib.nullcontext())
        other = stack.enter_context(contextlib.closing(sqlite3.connect(box.state / "timeline.db")))
        other.execute("BEGIN IMMEDIATE")
        assert [command for command in ("rm -rf src", "rm ../letter") if "locked" not in question(box, command)] == []
        assert [question(box, command) for command in ("rm notes", "echo > new", "rm -rf node_modules")] == [""] * 3


def test_while_recording_is_broken_each_prompt_says_so_and_only_the_worst_is_asked_about(box):
    (box.state / "timeline.db").unlink()
    (box.state / "timeline.db").mkdir()
    for _ in range(2):
        assert "not being recorded" in box.prompt()["systemMessage"]
    worst = ["rm -rf src", "rm ../photos/1/*", "rm .env", "echo > .env", "git reset --hard", "git branch -D main"]
    assert [command for command in worst if "database cannot be used" not in question(box, command)] == []
    for command in ("rm notes", "echo > notes", "rm -rf node_modules", "git checkout -b x", "npm test"):
        assert box.begin("Bash", {"command": command}).reply == {}
    assert "nothing is recorded" in box.run("doctor", status=1).out


def test_a_call_whose_first_hook_never_answered_is_told_of(box):
    box.shell("rm ../letter")
    told = box.send("PostToolUse", "Bash", tool_use_id="unheard", tool_input={"command": "rm ../letter"})
    assert "rm ../letter" in told["systemMessage"] and box.restore(status=1)["left"]


def test_the_same_event_again_gets_the_same_question(box):
    box.prelude += "hooks.MAX_FOUND_IN_A_HOOK = 5"
    call = box.begin("Bash", {"command": "rm -rf ../photos"})
    assert box.send("PreToolUse", "Bash", **call.fields)["permissionDecision"] == "ask"


def test_one_slow_git_call_does_not_make_the_persons_commit_the_agents(box):
    box.shell("echo mine >> notes; git commit -qam mine")
    box.wait(5)
    box.prelude += SLOW_GIT
    call = box.begin("Bash", {"command": "npm run task"})
    box.prelude = NO_FINISHER
    box.write("made", "x\n")
    call.end()
    assert box.names(box.restore()["restored"]) == ["made"] and box.git("log", "-1", "--format=%s") == "mine\n"


def test_with_a_git_that_is_always_slow_a_deleted_branch_comes_back(box):
    box.git("branch", "precious")
    box.prompt()
    box.prelude += SLOW_GIT
    box.tool_bash("git branch -D precious; echo more >> notes")
    box.send("Stop")
    box.restore()
    assert "precious" in box.git("branch")


def test_a_branch_that_a_slow_git_never_showed_is_asked_about_or_told_of(box):
    box.git("branch", "precious")
    box.prelude += SLOW_GIT
    assert "git did not answer in time" in question(box, "git branch -D precious")
    box.tool_script("git branch -D precious")
    assert "branches or stash unseen" in str(box.restore(status=1)["left"])
