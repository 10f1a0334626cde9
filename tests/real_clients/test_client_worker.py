"""The worker in the real client: it takes the events, and whatever happens to it, each change is recorded once."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from client import bash, edit, read, subagent, write
from interactive import session
from sandbox import changed_lines


def workers(box):
    """The pids of this sandbox's workers."""
    found = []
    for path in Path("/proc").glob("[0-9]*"):
        try:
            env = (path / "environ").read_bytes().split(b"\0")
        except OSError:
            continue
        if f"HOME={box.home}".encode() in env and any(item.startswith(b"AGENTDOC_WORKER=") for item in env):
            found.append(int(path.name))
    return found


def count_starts(box):
    """Have the installed module note each start of its own, and return how to count them."""
    module = box.claude / "hooks/agentdoc_hooks.py"
    log = box.root / "starts"
    module.write_text(module.read_text() + f"\nopen({str(log)!r}, 'ab', 0).write(b'.')\n")
    return lambda: len(log.read_bytes())


def summary(box):
    return [(Path(card["path"]).name, changed_lines(card), card["uncertain"]) for card in box.log("--all")]


def day(box, *middle):
    path = box.project / "a"
    return [read(path), edit(path, "one", "two"), *middle, bash("echo b > b"), edit(path, "two", "three")]


DAY = [("a", ["-one", "+two"], False), ("b", ["+b"], False), ("a", ["-two", "+three"], False)]
STARTS_OF_A_SESSION = 4  # For SessionStart, the resident worker that it starts, the bridge's, and its settings.


def test_a_step_starts_no_python_and_no_git_and_the_worker_ends_with_the_client(box, client):
    box.commit({"a": "one\n"})
    starts = count_starts(box)
    trace = box.root / "git-trace"
    seen = []

    def look(step):
        return lambda: seen.append((starts(), trace.stat().st_size, len(workers(box)))) or step

    def after_start_up():
        """No step waits for the bridge's request for its settings, so on a busy machine that may come late."""
        end = time.monotonic() + 30
        while starts() < STARTS_OF_A_SESSION and time.monotonic() < end:
            time.sleep(0.02)
        return bash("echo b > b")

    path = box.project / "a"
    warm = [read(path), edit(path, "one", "1"), after_start_up]
    steps = [edit(path, "1", "2"), bash("sed -i s/b/c/ b"), bash("cat a"), edit(path, "2", "3")]
    client.play(*warm, *map(look, steps), look("done"), env={"GIT_TRACE": str(trace)})
    assert len(box.log()) == 5 and not workers(box)
    assert {(count, running) for count, _, running in seen} == {(STARTS_OF_A_SESSION, 1)}
    assert b"numstat" not in trace.read_bytes()[seen[0][1] : seen[-1][1]]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
def test_the_launcher_takes_over_from_a_worker_that_has_failed(box, client, fate):
    box.commit({"a": "one\n"})

    def strike():
        (pid,) = workers(box)
        os.kill(pid, fate)
        return bash("cat a")

    client.play(*day(box, strike))
    assert summary(box) == DAY and not workers(box)


def test_a_worker_that_is_killed_during_a_command(box, client):
    box.commit({"a": "one\n"})
    client.play(lambda: bash(f"echo b > b; kill -9 {workers(box)[0]}"))
    assert summary(box) == [("b", ["+b"], False)]


def test_an_upgraded_module_and_changed_settings_take_effect_at_once(box, client):
    box.commit({"a": "one\n"})
    module = box.claude / "hooks/agentdoc_hooks.py"

    def tighten():
        box.configure(budget={"mode": "enforce", "red": {"loc": 5}})
        return write(box.project / "big", "x\n" * 9)

    def upgrade():
        module.write_text(module.read_text().replace("would put the diff budget", "would take the diff budget"))
        return write(box.project / "big", "x\n" * 9)

    model = client.play(bash("true"), tighten, upgrade, expect_hook_errors=True)
    assert "would put" in model.after(2) and "would take" in model.after(3) and not (box.project / "big").exists()


def test_a_subagents_changes_are_its_own(box, client):
    box.commit({"a": "one\n"})
    client.play(subagent(), bash("echo s > s"), write(box.project / "t", "t\n"), "finished", bash("echo m > m"))
    assert [(card["agent"], card["uncertain"]) for card in box.log()] == [
        *[("general-purpose", False)] * 2,
        (None, False),
    ]


def test_the_users_own_hooks_still_run_and_their_denial_stands(box, client):
    script = f"tee -a {box.root}/heard | grep -q forbidden && exit 2; exit 0"
    hook = {"matcher": "Bash", "hooks": [{"type": "command", "command": script}]}
    settings = json.loads(box.read(box.claude / "settings.json"))
    settings["hooks"]["PreToolUse"].append(hook)
    box.write(box.claude / "settings.json", json.dumps(settings))
    client.play(bash("touch forbidden"), bash("echo b > b"), expect_hook_errors=True)
    assert box.read(box.root / "heard").count("PreToolUse") == 2 and summary(box) == [("b", ["+b"], False)]
    assert json.loads(box.read(box.claude / "settings.json")) == settings


def test_what_is_saved_while_a_dialog_is_open_is_the_persons_and_nothing_is_uncertain(box, client):
    box.has_real_clock = True
    box.commit({"a": "one\n", "script": "echo two > a"})
    with session(client, bash("sh script"), "all finished") as screen:
        screen.expect("Do you want to proceed")
        box.write("mine", "typed meanwhile\n")
        time.sleep(2.5)
        screen.answer("1", until=lambda: not client.model.steps)
    assert summary(box) == [("a", ["-one", "+two"], False)]


def test_a_refused_command_is_blamed_for_nothing(box, client):
    box.commit({"script": "echo two > a"})
    with session(client, bash("sh script"), "all finished") as screen:
        screen.expect("Do you want to proceed")
        box.write("mine", "typed meanwhile\n")
        screen.answer("\x1b", until=lambda: "Interrupted" in screen.text())
        screen.submit("never mind")
        screen.expect("all finished")
    assert summary(box) == []


def test_the_worker_outlives_clear_and_dies_with_a_killed_client(box, client):
    box.commit({"a": "one\n"})
    with session(client, bash("echo b > b"), "first done", bash("echo c > c"), "second done", allowed="Bash") as screen:
        screen.expect("first done")
        before = workers(box)
        screen.submit("/clear")
        screen.wait_for(lambda: b'"clear"' in box.spool.read_bytes())
        time.sleep(0.5)  # For the client to draw its prompt again.
        screen.submit("again")
        screen.expect("second done")
        assert workers(box) == before and len(before) == 1
        screen.process.kill()
        screen.wait_for(lambda: not workers(box))
    assert summary(box) == [("b", ["+b"], False), ("c", ["+c"], False)]
    assert len({card["session"] for card in box.log("--all")}) == 2


# A handler that holds up the second call's event until a file is there, or else for five seconds. A resident worker
# must not start on that before it has heard of the step's end, however busy the machine is.
HOLD_UP = """
LULL_SECONDS = 10
def hold_up(hook, calls=[]):
    calls.append(hook)
    end = time.time() + 5
    while len(calls) == 2 and not os.path.exists({go!r}) and time.time() < end:
        time.sleep(0.02)
    return Reply("went on" if time.time() < end else "was waited for") if len(calls) == 2 else None
HANDLERS[{event!r}].append(("record", hold_up))
"""


@pytest.fixture(params=["bridge", pytest.param("resident", marks=pytest.mark.long)])
def first_step(box, client, request):
    """A step after which either kind of worker is up, and may let the client go on."""
    bridge = box.claude / "skills/agentdoc/hooks/bridge.js"
    bridge.write_text(bridge.read_text().replace("QUICK_STEP_MS = 1000", "QUICK_STEP_MS = 60000"))
    if request.param == "bridge":
        return bash("true")
    shutil.rmtree(box.claude / "skills")
    return bash(f"until [ -s {box.cache}/.doors/*/pid ]; do sleep 0.1; done")


@pytest.mark.parametrize("event, tool", [("after", "Bash"), ("step", "Write")])
def test_the_model_does_not_wait_for_a_quiet_step_and_hears_of_it_with_the_next(box, client, first_step, event, tool):
    box.commit({"a": "one\n"})
    module = box.claude / "hooks/agentdoc_hooks.py"
    module.write_text(module.read_text() + HOLD_UP.format(go=str(box.root / "go"), event=event))

    def go():
        box.write(box.root / "go", "")
        return bash("true")

    model = client.play(first_step, write(box.project / "b", "x\n") if tool == "Write" else bash("cat a"), go)
    assert "went on" in model.after(3) and model.everything().count("went on") == 1
    assert len(box.log()) == (tool == "Write")


def test_what_a_writing_command_did_is_told_in_its_own_step(box, client, first_step):
    box.commit({"big": "line\n" * 300})
    model = client.play(first_step, bash("echo short > big"))
    assert model.after(2).count("removes most of big") == 1


def test_an_edit_is_recorded_if_the_worker_dies_while_nobody_waits_for_it(box, client, first_step):
    box.commit({"a": "one\n"})
    module = box.claude / "hooks/agentdoc_hooks.py"
    dying = "lambda hook: os._exit(1) if hook.context.is_worker and hook.call.edited else None"
    module.write_text(module.read_text() + f"\nHANDLERS['after'].insert(0, ('record', {dying}))\n")
    client.play(first_step, *day(box))
    assert summary(box) == DAY


def test_the_last_edit_of_a_run_that_is_cut_off_is_recorded(box, client, first_step):
    box.commit({"a": "one\n"})
    client.play(first_step, *day(box), flags=["--max-turns", "3"])
    assert summary(box) == DAY[:1]
