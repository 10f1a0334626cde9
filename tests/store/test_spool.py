import contextlib
import json
import os
import random
import subprocess
import time
from collections import Counter

import limits
import pytest
from launcher_cache import source_with
from sandbox import IN_PROCESS, MODULE, PYTHON
from steady import unhurried

import agentdoc_hooks as hooks


def test_records_are_the_payload_less_its_large_fields(box):
    box.tool_write("a.txt", "one\n")
    box.tool_edit("a.txt", "one", "two", agent_id="a1", agent_type="Explore")
    records = box.records()
    assert [record["hook_event_name"] for record in records] == ["PreToolUse", "PostToolUse"] * 2
    assert all(type(record["ts"]) is int and record["agentdoc"]["format"] == 1 for record in records)
    assert all("content" not in record["tool_input"] for record in records)
    assert "content" not in records[1]["tool_response"] and "originalFile" not in records[3]["tool_response"]
    assert (records[3]["agent_type"], records[3]["tool_input"]["new_string"]) == ("Explore", "two")


def test_the_original_file_is_kept_when_there_is_no_copy(box):
    path = box.write("a.txt", "two\n")
    box.send("PostToolUse", "Edit", tool_input={"file_path": str(path)}, tool_response={"originalFile": "one\n"})
    assert box.records()[0]["tool_response"] == {"originalFile": "one\n"}


def test_a_record_is_capped(box):
    box.write("a.txt", "x")
    box.tool_edit("a.txt", "x", "y" * 1_000_000, unknown="z" * 1_000_000)
    assert max(map(len, box.spool.read_bytes().splitlines())) <= limits.MAX_RECORD_BYTES
    assert box.log()[0]["added"] == 1


def test_a_torn_last_line_does_not_spoil_the_next(box):
    box.write(box.spool, '{"hook_event_name": "PostTo')
    box.send("SessionStart")
    assert json.loads(box.spool.read_bytes().splitlines()[1])["source"] == "startup"


def test_a_fifo_in_place_of_the_spool_does_not_hang(rough_box):
    rough_box.state.mkdir(parents=True)
    os.mkfifo(rough_box.spool)
    rough_box.tool_write("a.txt", "a\n")
    assert len(rough_box.log()) == 1 and rough_box.errors()


@pytest.mark.parametrize("extra, rotated", [(0, False), (1, True)])
def test_rotation_is_strictly_over_the_limit_and_loses_nothing(box, extra, rotated):
    box.tool_write("a.txt", "a\n")
    with box.spool.open("ab") as spool:
        spool.write(b" " * (limits.MAX_SPOOL_BYTES - spool.tell() - 1 + extra) + b"\n")
    box.send("SessionStart", source="compact")
    assert box.spool.with_suffix(".jsonl.1").exists() == rotated
    box.tool_write("b.txt", "b\n")
    assert [os.path.basename(card["path"]) for card in box.log()] == ["a.txt", "b.txt"]


def dead_pid():
    with subprocess.Popen(["true"]) as process:
        return process.pid


@pytest.mark.parametrize("owner", ["dead", "nobody", "garbage", "expired"])
def test_an_abandoned_lock_is_taken_without_waiting(tmp_path, monkeypatch, owner):
    lock = tmp_path / "spool.lock"
    lock.mkdir()
    if owner != "nobody":
        (lock / "pid").write_text({"dead": str(dead_pid()), "garbage": "?", "expired": str(os.getpid())}[owner])
    if owner == "expired":
        os.utime(lock / "pid", (0, time.time() - 10))
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))
    with hooks.Lock(str(lock)) as locked:
        assert locked
    assert os.listdir(tmp_path) == []


def test_a_live_lock_is_respected_and_not_released_by_another(tmp_path):
    path = str(tmp_path / "spool.lock")
    with hooks.Lock(path) as first:
        with hooks.Lock(path, patience=0.02) as second:
            assert (first, second) == (True, False)
        assert len(os.listdir(path)) == 1


def test_a_slow_taker_cannot_remove_a_quicker_ones_lock(tmp_path, monkeypatch):
    path = str(tmp_path / "spool.lock")
    hooks.Lock(path).__enter__()
    quick, quick_files = hooks.Lock(path), []

    def no_such_process(*_):
        raise ProcessLookupError

    def overtaken(*_):  # The slow taker has judged the owner dead; before it acts, the quick one takes over.
        monkeypatch.setattr(os, "kill", no_such_process)
        assert quick.__enter__()
        monkeypatch.undo()
        quick_files.extend(os.listdir(path))
        raise ProcessLookupError

    monkeypatch.setattr(os, "kill", overtaken)
    with hooks.Lock(path, patience=0.02) as slow:
        assert not slow
        assert quick_files and os.listdir(path) == quick_files


def test_another_programs_lock_file_is_left_alone(box):
    lock = box.write(box.state / "spool.lock", "")
    box.send("SessionStart")
    assert lock.is_file() and len(box.records()) == 1


def test_an_event_delivered_to_two_copies_takes_effect_once(box):
    patient = source_with({**unhurried(), "REPEAT_SECONDS": 100, "TWIN_SECONDS": 100}, has_real_clock=False)
    copies = [box.write(box.root / folder / MODULE.name, patient) for folder in ("own", "vendored")]
    arguments = {"file_path": str(box.project / "a.txt"), "content": "a\n"}
    for payload in (
        box.payload("SessionStart"),
        box.payload("PreToolUse", "Write", tool_input=arguments),
        box.payload("PostToolUse", "Write", tool_input=arguments),
    ):
        path = box.write(box.root / "payload", json.dumps(payload))
        box.spawn(["sh", "-c", '"$0" "$1" <"$3" & "$0" "$2" <"$3"; wait', PYTHON, *copies, path])
        box.spawn([PYTHON, copies[0]], json.dumps(payload))
        box.write("a.txt", "a\n") if payload["hook_event_name"] == "PreToolUse" else None
    assert [record["hook_event_name"] for record in box.records()] == ["SessionStart", "PreToolUse", "PostToolUse"]


WRITER = """
template = json.loads(sys.stdin.read())
for number in range(50):
    name = f"{os.getpid()}-{number}"
    deliver({**template, "tool_use_id": name, "agent_id": name, "agent_type": name})
    os.write(1, name.encode() + b"\\n")
os._exit(0)
"""


def whole_records(data):
    for line in data.splitlines():
        with contextlib.suppress(ValueError):  # Padding, or the last words of a killed writer.
            yield json.loads(line)


@pytest.mark.long
def test_32_writers_some_killed_leave_every_finished_event_once(rough_box):
    box, writers = rough_box, []
    arguments = {"file_path": str(box.write("a.txt", "a\n")), "old_string": "x" * 500, "new_string": "a"}
    box.run("--version")
    box.write(box.spool, b" " * (limits.MAX_SPOOL_BYTES - limits.MB) + b"\n")  # So it rotates while they write.
    for number in range(32):
        payload = box.payload("PostToolUse", "Edit", tool_input=arguments, session_id=f"session-{number % 8}")
        with box.write(box.root / f"payload-{number}", json.dumps(payload)).open() as stdin:
            argv = box.argv(prelude=IN_PROCESS + WRITER)
            writers.append(subprocess.Popen(argv, stdin=stdin, stdout=subprocess.PIPE, env=box.env, cwd=box.project))
    finished = []
    killed = random.Random(1).sample(writers, 8)
    for writer in killed:
        finished += writer.stdout.readline().split()
        writer.kill()
    for writer in writers:
        with writer:
            finished += writer.stdout.read().split()
    older = box.spool.with_suffix(".jsonl.1")
    records = whole_records(older.read_bytes() + b"\n" + box.spool.read_bytes())
    recorded = [record["tool_use_id"].encode() for record in records]
    assert len(finished) >= 24 * 50
    logged = [card["agent"].encode() for card in box.log("--all")]
    assert len(recorded) == len(set(recorded)) and len(logged) == len(set(logged))
    # The timeline is written first, so only the event in which a writer was killed can be missing from the spool.
    counts = Counter(int(name.split(b"-")[0]) for name in finished)
    interrupted = {f"{writer.pid}-{counts[writer.pid]}".encode() for writer in killed}
    assert set(finished) <= set(recorded) <= set(logged) <= set(finished) | interrupted


@pytest.mark.parametrize("seed", range(20))
def test_exactly_the_whole_lines_are_read_whatever_their_length(box, seed):
    def line(name, length):
        record = box.payload("PostToolUse", "Edit", tool_use_id=name, tool_input={"file_path": name})
        return json.dumps(record).ljust(length)

    rng = random.Random(seed)
    lengths = rng.choices([0, 1, 900, 65535, 65536, 300_000], k=rng.randrange(12))
    names = [f"f{number}" for number, length in enumerate(lengths) if length > 1]
    lines = [line(f"f{number}", length) if length > 1 else "x" * length for number, length in enumerate(lengths)]
    unfinished = rng.choice(["", "yyyyy", line("unfinished", 70_000)])
    box.write(box.spool, "\n".join([*lines, unfinished]))
    assert [os.path.basename(card["path"]) for card in box.log("--all")] == names
