"""On an event the program never raises, always exits 0, and prints at most one JSON object."""

import json
import os
import resource
import shutil
import subprocess

import pytest
from sandbox import MODULE, PAYLOADS, PYTHON

import agentdoc_hooks as hooks


def edit_payload(box, name="PreToolUse", file="a.txt"):
    arguments = {"file_path": str(box.project / file), "old_string": "a", "new_string": "b"}
    return json.dumps(box.payload(name, "Edit", tool_input=arguments), ensure_ascii=False).encode()


@pytest.mark.parametrize(
    "stdin",
    [b"", b"\n", b'{"hook_event_name": "PreTo', b"\xff\xfe\0{", b"[" * 200_000, b"null", b"[1]", b'"text"', b"{}"],
    ids=lambda data: repr(data[:12]),
)
@pytest.mark.parametrize("arguments", [["PreToolUse"], []])
def test_input_that_is_no_payload_is_passed_over(rough_box, stdin, arguments):
    done = rough_box.run(*arguments, stdin=stdin)
    assert (done.out, done.err) == ("", "")
    assert not rough_box.spool.exists()


@pytest.mark.parametrize("extra, recorded", [(0, True), (1, False)])
def test_the_payload_limit_from_both_sides(rough_box, extra, recorded):
    rough_box.run("PreToolUse", stdin=edit_payload(rough_box).ljust(hooks.MAX_PAYLOAD_BYTES + extra))
    assert rough_box.spool.exists() == recorded
    assert ("the limit is 64 MB" in rough_box.errors()) != recorded


def wrong_types(payload):
    """Each field, at any depth, replaced by each kind of JSON value in turn."""
    places = payload.items() if isinstance(payload, dict) else enumerate(payload)
    for key, value in places:
        inner = wrong_types(value) if isinstance(value, (dict, list)) else ()
        for wrong in [None, True, 7, float("nan"), "", "\0\ud800", [[]], {"x": {}}, *inner]:
            copy = payload.copy()
            copy[key] = wrong
            yield copy


REPLAY = """
for line in open(os.environ["PAYLOADS"], "rb"):
    print(json.dumps(hooks.dispatch(line, hooks.Context.of_process())))
sys.exit()
"""


@pytest.mark.long
def test_any_field_of_the_wrong_type_is_no_fault(box):
    box.write("a.txt", "one\ntwo\n")
    real = [json.loads(json.dumps(p).replace('"/project', f'"{box.project}')) for p in PAYLOADS.values()]
    cases = [case for payload in real for case in wrong_types(payload)]
    for number, case in enumerate(cases):
        case.update({"tool_use_id": f"id{number}"} if str(case.get("tool_use_id")).startswith("toolu") else {})
    for place in reversed(range(0, len(cases), 20)):  # Or hundreds of calls stay open, and slow each event down.
        cases.insert(place, box.payload("Stop", session_id=real[0]["session_id"]))
    path = box.write(box.root / "payloads", "".join(json.dumps(case) + "\n" for case in cases))
    done = box.run("hook", prelude=REPLAY, env={"PAYLOADS": str(path)})
    assert all(isinstance(json.loads(line), dict) for line in done.out.splitlines())
    for record in box.records():
        assert all(isinstance(record.get(key, ""), str) for key in hooks.TEXT_FIELDS.split())
    assert b"NaN" not in box.spool.read_bytes() and b"\\ud800" not in box.spool.read_bytes()
    assert box.log("--all")


@pytest.mark.parametrize("name", ["SomethingNew", "preToolUse", "Notification"])
@pytest.mark.parametrize("argument", ["PreToolUse", "whatever"])
def test_an_unknown_event_does_nothing(box, name, argument):
    assert box.run(argument, stdin=json.dumps({"hook_event_name": name, "cwd": str(box.project)})).out == ""
    assert not box.state.exists()


@pytest.mark.parametrize("word", ["SessionStart", "session-start", "SESSION_START"])
def test_the_argument_is_the_fallback(box, word):
    box.run(word, stdin=b"\xef\xbb\xbf" + json.dumps({"session_id": "s", "cwd": str(box.project)}).encode())
    assert [record["hook_event_name"] for record in box.records()] == ["SessionStart"]


def test_a_slip_of_the_keys_is_a_usage_error(box):
    assert "did you mean doctor" in box.run("docter", status=1).err
    assert "log --help" in box.run("log", "--nonsense", status=1).err


def test_without_any_home_nothing_is_written(box):
    done = box.run("PreToolUse", stdin=edit_payload(box), env={"HOME": None})
    assert (done.out, done.err, os.listdir(box.project), os.listdir(box.home)) == ("", "", [], [])
    assert "HOME" in box.run("log", env={"HOME": None}, status=3).err


def test_a_store_that_cannot_be_written_is_silent(box):
    blocker = box.write("a.txt", "a")
    for name in ("SessionStart", "PreToolUse", "PostToolUse"):
        env = {"XDG_STATE_HOME": str(blocker), "XDG_CACHE_HOME": str(blocker)}
        done = box.run(stdin=edit_payload(box, name), env=env)
        assert (done.out, done.err) == ("", "")


def test_after_a_full_disk_the_next_event_works(rough_box):
    box = rough_box
    box.write("a.txt", "a" * 5000)
    box.send("SessionStart")
    full = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (700, 700))}
    assert box.run(stdin=edit_payload(box), **full).err == ""
    box.tool_write("b.txt", "b\n")
    assert [card["kind"] for card in box.log()] == ["error", "created"]
    assert not list(box.home.rglob("*.tmp"))


def test_a_deleted_working_directory(box):
    gone = box.root / "gone"
    gone.mkdir()
    box.run(stdin=edit_payload(box), cwd=gone, prelude="os.rmdir(os.getcwd())")
    assert len(box.records()) == 1


@pytest.mark.parametrize("redirect", [">&-", ">/dev/full", ">&- 2>&-", "| true"])
def test_a_closed_stdout(box, redirect):
    box.write(box.claude / "agentdoc.json", "{")  # So that there is something to say.
    script = f'set -o pipefail; "$@" {redirect}'
    done = box.spawn(["bash", "-c", script, "bash", PYTHON, MODULE, "PreToolUse"], edit_payload(box))
    assert (done.returncode, done.err, len(box.records())) == (0, "", 1)


def test_a_stdin_that_never_ends_is_given_up(rough_box):
    argv = rough_box.argv("Stop", prelude="hooks.HANDLER_SECONDS = 0.1")
    with subprocess.Popen(argv, stdin=subprocess.PIPE, env=rough_box.env, cwd=rough_box.project) as process:
        assert process.wait(30) == 0


def japanese_locale(box):
    argv = ["localedef", "-i", "ja_JP", "-f", "EUC-JP", box.root / "ja_JP.eucJP"]
    if not shutil.which("localedef") or box.spawn(argv).returncode:
        pytest.skip("no Japanese locale can be built here")
    return {"LOCPATH": str(box.root), "LC_ALL": "ja_JP.eucJP"}


@pytest.mark.parametrize("locale", ["C", "Japanese"])
def test_names_and_text_survive_any_locale(box, locale):
    env = japanese_locale(box) if locale == "Japanese" else {"LC_ALL": "C", "PYTHONUTF8": "0", "LANG": "C"}
    for name, text in (("PreToolUse", "古い é\n"), ("PostToolUse", "新しい 🙂\n")):
        box.write("日本語 é.txt", text)
        assert box.spawn([PYTHON, MODULE, name], edit_payload(box, name, "日本語 é.txt"), env).returncode == 0
    shown = box.spawn([PYTHON, MODULE, "log"], env=env).out
    assert "日本語 é.txt" in shown and "-古い é\n+新しい 🙂" in shown


@pytest.mark.parametrize("fault", ["1 / 0", "hooks.time.sleep(60)"])
def test_one_handlers_fault_spares_the_others(rough_box, fault):
    prelude = f"hooks.HANDLER_SECONDS = 1; hooks.HANDLERS['start'].insert(0, ('', lambda event: {fault}))"
    assert rough_box.send("SessionStart", prelude=prelude) == {}
    assert len(rough_box.records()) == 1
    assert "SessionStart <lambda>" in rough_box.run("doctor", status=1).out


def test_the_error_log_is_bounded(rough_box):
    prelude = "for _ in range(1500): hooks.log_fault(hooks.Context.of_process(), 'test', ValueError('x' * 999))"
    rough_box.run("--version", prelude=prelude)
    assert 0 < sum(path.stat().st_size for path in rough_box.state.glob("errors.log*")) < 140_000


def test_replies_merge_into_one_object_and_the_stricter_decision_stands():
    replies = [hooks.Reply("one", "hello", "deny", "no"), hooks.Reply("two", "", "ask", "maybe")]
    specific = {"additionalContext": "one\n\ntwo", "permissionDecision": "deny", "permissionDecisionReason": "no"}
    write = hooks.CLAUDE_CODE.write
    assert write(hooks.Event("before", "PreToolUse"), hooks.merged(replies)) == {
        "hookSpecificOutput": {"hookEventName": "PreToolUse", **specific},
        "systemMessage": "hello",
    }
    assert write(hooks.Event("stop", "Stop"), hooks.Reply("this would restart the turn")) == {}


AS_ON_WINDOWS = """
import subprocess  # Which on POSIX needs what is taken away next.
sys.modules.update(fcntl=None, curses=None)
del os.posix_spawnp, os.chown, sys.modules["_signal"].SIGALRM
"""


def test_the_hooks_work_without_what_only_posix_has(box):
    box.commit({"a": "one\n"})
    send = box.send
    box.send = lambda *arguments, **fields: send(*arguments, prelude=AS_ON_WINDOWS, **fields)
    assert "yellow" in box.tool_write("b", "x\n" * 500).reply["additionalContext"]
    box.tool_bash("echo two >> $(echo a)")
    assert [card["kind"] for card in box.log()] == ["created", "modified"]


def test_the_off_switch(box):
    box.run(stdin=edit_payload(box), env={"AGENTDOC_DISABLE": "1"})
    assert os.listdir(box.home) == []
