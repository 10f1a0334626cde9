"""The resident worker. Whatever happens to it, each event takes effect once, and nothing is left after its client."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from resident import PlainClient, doors, processes_of, wait_until
from sandbox import changed_lines
from tools import program, unavailable

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it looks in /proc")
SHELLS = {"dash": [], "bash": ["--posix"]}
# Notes who answers each event, in capitals if the client has not waited. Such an event stalls while the file `gate` is
# there, and the stand-in for a call's end is slow. A worker sends itself the signal that a command names, once it has
# done the work.
WATCHED = """
def dispatch(payload, context, word="", real=dispatch):
    while context.is_unheard and context.is_worker and os.path.exists(context.env["HOME"] + "/gate"):
        time.sleep(0.01)
    time.sleep(0.3 if context.is_unheard and not context.is_worker and b'"PostToolUse"' in payload else 0)
    reply = real(payload, context, word)
    who = "worker" if context.is_worker else "launcher"
    with open(context.env["TMPDIR"] + "/answers", "a") as log:
        print(who.upper() if context.is_unheard else who, file=log)
    fate = re.search(rb"# (\\w+) at (\\w+)", payload)
    if fate and context.is_worker and fate[2].decode() == context.event_kind:
        os.kill(os.getpid(), getattr(signal, fate[1].decode()))
    return reply
"""
VITAL = "rm -rf ../home"  # Only a literal path in the sandbox, and it is never run.


@pytest.fixture(params=["dash", pytest.param("bash", marks=pytest.mark.long)])
def shell(request):
    return [program(request.param), *SHELLS[request.param]]


@contextlib.contextmanager
def served(box, shell):
    with PlainClient(box, shell, WATCHED) as client:
        box.send = client.send
        box.send("SessionStart")
        client.worker()
        box.prompt()
        answers(box)
        yield client
    wait_until(lambda: not processes_of(box))
    assert doors(box) == [] and [path.name for path in (box.root / "tmp").iterdir()] == ["answers"]


@pytest.fixture
def client(box, shell):
    box.commit({"a": "one\n"})
    with served(box, shell) as client:
        yield client


def answers(box):
    log = box.root / "tmp/answers"
    words = log.read_text().split()
    log.write_text("")
    return words


def summary(box):
    return [(os.path.basename(card["path"]), changed_lines(card), card["uncertain"]) for card in box.log("--all")]


def test_it_answers_from_the_second_event_to_the_sessions_end(box, client):
    box.tool_bash("echo two > a")
    assert box.begin("Bash", {"command": VITAL}).reply["permissionDecision"] == "ask"
    (door,) = doors(box)
    assert door.stat().st_mode & 0o77 == 0
    assert [path.name for path in door.iterdir() if path.is_file() and path.name != "busy"] == ["pid"]
    box.send("SessionEnd")
    wait_until(lambda: not processes_of(box))
    assert answers(box) == ["worker"] * 4 and summary(box) == [("a", ["-one", "+two"], False)]


def test_a_reply_reaches_the_client_letter_for_letter(box, client):
    line = "* $HOME `id` \\n \\0 %s \t é " * 400
    box.run("doc", "new", "chat.md")
    box.prompt()
    box.write("chat.md", box.read("chat.md") + line[:900] + "\n")
    assert line[:899] in box.prompt(line)["additionalContext"] and set(answers(box)) == {"worker"}


def test_eight_events_at_once(box, client):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: box.tool_write(f"file{number}", f"{number}\n"), range(8)))
    assert sorted(summary(box)) == [(f"file{number}", [f"+{number}"], False) for number in range(8)]
    assert len(answers(box)) == 16


def test_a_payload_of_60_megabytes(box, client):
    call = box.begin("Bash", {"command": "echo two > a"})
    box.write("a", "two\n")
    call.end({"stdout": "x" * 60 * 2**20})
    assert answers(box) == ["worker"] * 2 and summary(box) == [("a", ["-one", "+two"], False)]


@pytest.mark.parametrize("fate", ["SIGKILL", pytest.param("SIGSTOP", marks=pytest.mark.long)])
@pytest.mark.parametrize("kind", ["before", "after"])
def test_a_kill_or_a_hang_in_mid_event(box, client, fate, kind):
    box.tool_bash(f"echo two > a # {fate} at {kind}")
    assert "launcher" in answers(box)
    client.worker()
    box.tool_bash("echo b > b")
    assert summary(box) == [("a", ["-one", "+two"], False), ("b", ["+b"], False)] and answers(box)[-1] == "worker"


@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
@pytest.mark.long
def test_the_question_is_never_lost(box, client, fate):
    assert box.begin("Bash", {"command": f"{VITAL} # {fate} at before"}).reply["permissionDecision"] == "ask"


@pytest.fixture
def paced(box, client):
    """The client has shown that it reports the end of each step."""
    box.tool_bash("cat a").batch()
    assert answers(box) == ["worker", "worker", "WORKER"]
    return client


def test_the_client_waits_only_for_what_may_be_news(box, paced):
    box.tool_bash("cat a").batch()
    box.tool_edit("a", "one", "two").batch()
    assert answers(box) == ["worker", "WORKER", "WORKER"] * 2
    box.tool_bash("echo three > a").batch()
    assert answers(box) == ["worker", "WORKER", "worker"]
    box.begin("Bash", {"command": "cat b"}).fail("Exit code 1").batch("Exit code 1")
    box.begin("Bash", {"command": "cat a"}, agent_id="helper").end().batch()
    assert answers(box) == ["worker"] * 6
    assert summary(box) == [("a", ["-one", "+two"], False), ("a", ["-two", "+three"], False)]


def test_what_a_calls_end_has_to_say_comes_with_the_steps(box, paced):
    box.write("a", "line\n" * 2000)
    call = box.tool_bash("echo short > a")
    step = call.batch()
    assert call.result == {} and answers(box) == ["worker", "WORKER", "worker"]
    assert step["additionalContext"].count("removes most of a") == step["systemMessage"].count("removes most of a") == 1


def test_a_step_that_fills_the_context_is_waited_for(box, paced):
    call = box.tool_bash("cat a")
    usage = {"type": "assistant", "message": {"usage": {"input_tokens": 700_000}}}
    box.write(box.payload("Stop")["transcript_path"], json.dumps(usage) + "\n")
    assert "% full" in call.batch()["additionalContext"]


def test_a_step_whose_file_a_formatter_has_changed_is_waited_for(box, paced):
    call = box.tool_edit("a", "one", "two")
    box.write("a", "TWO\n")
    call.batch()
    assert answers(box) == ["worker", "WORKER", "worker"]
    box.restore()
    assert box.read("a") == "one\n"


def test_a_save_just_after_a_quiet_step_is_the_persons(box, paced):
    box.commit({"b": "1\n2\n3\n4\n5\n"})
    call = box.tool_edit("b", "1", "agent")
    gate = box.write(box.home / "gate", "")
    paced.waits_for_the_work = False
    call.batch()
    box.write("b", box.read("b") + "person\n")
    gate.unlink()
    box.send("Stop")
    box.restore()
    assert box.read("b") == "1\n2\n3\n4\n5\nperson\n" and answers(box) == ["worker", "WORKER", "WORKER", "worker"]


@pytest.mark.parametrize("fate", ["SIGKILL", pytest.param("SIGSTOP", marks=pytest.mark.long)])
def test_an_event_is_not_lost_if_the_worker_fails_after_the_client_has_gone_on(box, paced, fate):
    box.write("a", "line\n" * 2000)
    box.write(box.home / "gate", "")
    paced.waits_for_the_work = False
    call = box.tool_bash("echo short > a")
    os.kill(paced.worker(), getattr(signal, fate))
    step = call.batch()
    wait_until(lambda: "LAUNCHER" in (box.root / "tmp/answers").read_text())
    told = step.get("additionalContext", "") + box.prompt().get("additionalContext", "")
    assert told.count("removes most of a") == 1
    assert [(card["added"], card["uncertain"]) for card in box.log("--all")] == [(1, False)]


@pytest.mark.parametrize("fate", ["SIGKILL", "SIGTERM"])
def test_no_event_overtakes_those_that_a_dead_worker_had_put_off(box, paced, fate):
    box.write(box.home / "gate", "")
    paced.waits_for_the_work = False
    call = box.tool_edit("a", "one", "two")
    os.kill(paced.worker(), getattr(signal, fate))
    call.batch()
    (box.home / "gate").unlink()
    assert answers(box) == ["worker", "LAUNCHER", "launcher"]
    assert summary(box) == [("a", ["-one", "+two"], False)]


def test_an_event_whose_stand_in_never_comes_holds_up_no_other(box, client):
    (door,) = doors(box)
    ticket = box.write(door / "later-1", "")
    os.kill(client.worker(), signal.SIGKILL)
    assert box.begin("Bash", {"command": VITAL}).reply["permissionDecision"] == "ask"
    assert not ticket.exists()


@pytest.mark.parametrize("kind", ["after", "step"])
def test_a_kill_at_the_end_of_an_event_that_was_not_waited_for(box, paced, kind):
    paced.waits_for_the_work = False
    box.tool_edit("a", "one", f"two # SIGKILL at {kind}").batch()
    wait_until(lambda: "LAUNCHER" in (box.root / "tmp/answers").read_text())
    box.tool_bash("echo b > b").batch()
    assert summary(box) == [("a", ["-one", f"+two # SIGKILL at {kind}"], False), ("b", ["+b"], False)]


def test_a_process_that_has_got_its_pid_is_left_alone(box, client):
    os.kill(client.worker(), signal.SIGKILL)
    wait_until(lambda: not processes_of(box))
    with subprocess.Popen(["sleep", "60"]) as stranger:
        (doors(box)[0] / "pid").write_text(f"{stranger.pid}\n")
        box.tool_bash("echo two > a")
        assert stranger.poll() is None and client.worker() != stranger.pid
        stranger.kill()
    assert summary(box) == [("a", ["-one", "+two"], False)]


def test_an_upgrade_between_a_calls_start_and_its_end(box, client):
    old = client.worker()
    call = box.begin("Bash", {"command": "make"})
    box.write("a", "two\n")
    module = box.claude / "hooks/agentdoc_hooks.py"
    module.write_text(module.read_text() + "# Another release.\n")
    call.end()
    wait_until(lambda: old not in processes_of(box))
    assert summary(box) == [("a", ["-one", "+two"], False)]


def test_an_uninstall_ends_it(box, client):
    box.run("uninstall")
    wait_until(lambda: not processes_of(box))
    assert doors(box) == []


def test_each_session_has_its_own(box, client):
    first = client.worker()
    box.tool_bash("echo two > a")
    box.session = "session-2"
    box.prompt()
    assert client.worker() != first
    box.tool_bash("echo b > b")
    box.send("SessionEnd")
    wait_until(lambda: processes_of(box) == [first])
    assert [card["session"] for card in box.log("--all")] == ["session-1", "session-2"]


@pytest.mark.parametrize("trouble", ["full", "read-only"])
def test_a_home_that_can_no_longer_be_written(rough_box, shell, trouble):
    box = rough_box
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=12m,nr_inodes=400", "tmpfs", box.home]).returncode:
        (unavailable if os.geteuid() == 0 else pytest.skip)("a mount is not allowed here")
    try:
        box.commit({"a": "one\n"})
        with PlainClient(box, shell, WATCHED) as client:
            box.send = client.send
            if trouble == "full":
                box.prompt()
                client.worker()
                box.shell("head -c 20M /dev/zero > ../home/big || true; cd ../home; seq 400 | xargs touch || true")
            else:
                subprocess.run(["mount", "-o", "remount,ro", box.home], check=True)
            told = str([box.prompt(), box.tool_bash("echo two > a").result])
            assert "agentdoc: " in told and box.begin("Bash", {"command": VITAL}).reply["permissionDecision"] == "ask"
        wait_until(lambda: not processes_of(box))
        assert doors(box) == []
    finally:
        subprocess.run(["umount", "--lazy", box.home], check=True)
