"""What earlier releases really stored opens whole, under the same IDs, and can be restored from."""

import json
import shutil
import sqlite3
import subprocess
import time

import pytest
from client import Client, bash, edit, read, write
from sandbox import PYTHON, changed_lines, released_source

import agentdoc_hooks as hooks

RELEASES = {"0.1.0": "b49ac23", "0.2.0": "969baf3"}
RECORD = (
    '{"hook_event_name":"FileChange","session_id":"s","cwd":"ROOT","tool_name":"Bash","tool_use_id":"t-1","ts":1,'
    '"agentdoc":{"format":1,"root":"ROOT","feeds":["ROOT"],"turn":"p","command":"sed","before":"file","after":"file",'
    '"before_mode":33261,"after_mode":33188,"path":"ROOT/a"}}\n'
)
TOKEN = "ghp_" + "madeup" * 6
FILES = {"a": "one\n", "b": "bee\n", "c": "sea\n", ".gitignore": "*.local\n.mcp.json\n"}


class Release:
    """While its block runs, the sandbox runs an earlier release, taken from this repository's history."""

    def __init__(self, box, commit):
        source = released_source(commit)
        if not source:
            pytest.skip(f"this checkout lacks the commit {commit}")
        self.box, self.folder = box, box.write(box.root / commit / "agentdoc_hooks.py", source).parent

    def __enter__(self):
        start = "import sys; sys.path.insert(0, sys.argv.pop(1)); import agentdoc_hooks as h; sys.exit(h.main())"
        self.box.may_fork = False
        self.box.argv = lambda *words, prelude="": [PYTHON, "-I", "-S", "-c", start, self.folder, *map(str, words)]

    def __exit__(self, *_):
        del self.box.argv, self.box.may_fork


def a_day(box):
    """Work with an edit, a command, a summary and an undo. Return the tree from before."""
    box.commit(FILES)
    before = box.tree()
    box.send("SessionStart")
    box.prompt("first")
    box.tool_edit("a", "one", "two")
    box.tool_bash("sed -i s/bee/wasp/ b && rm c")
    box.prompt("second")
    box.tool_write("mistake", "x\n")
    box.run("undo", "--yes")
    box.tool_bash("for n in $(seq 120); do echo $n > f$n; done")
    box.send("Stop")
    return before


def test_a_change_of_format_1_is_shown_under_the_same_id_and_undone(box):
    box.write(box.spool, RECORD.replace("ROOT", str(box.project)))
    for path, text in ((box.cache / "s/t-1", "old\n"), (box.cache / "s/t-1.after", "new\n"), ("a", "new\n")):
        box.write(path, text).chmod(0o644)
    assert [(card["id"], changed_lines(card)) for card in box.log()] == [("0115b4be", ["-old", "+new"])]
    box.run("undo", "--yes")
    assert box.tree() == {"a": (b"old\n", 0o100755)}


def test_a_summary_of_format_1_keeps_its_own_time(box):
    part = RECORD.replace('"format":1,', '"format":1,"group":"t",')
    summary = RECORD.replace('"t-1","ts":1,', '"t","ts":5000,').replace('"format":1,', '"summary":"1 file","parts":1,')
    box.write(box.spool, (part + summary).replace("ROOT", str(box.project)))
    assert [card["time"] for card in box.log()] == ["1970-01-01T00:00:05Z"]


def test_a_document_of_format_1_keeps_its_snapshot(box):
    path = str(box.write("chat.md", "seen\nnew\n"))
    followed = json.dumps({"format": 1, "documents": {path: {}}})
    box.write(box.state / f"documents/project-{hooks.digest(str(box.project))}.json", followed)
    box.write(box.state / f"documents/{hooks.digest(path)}.snapshot", "seen\n")
    assert " seen\n+new\n" in box.prompt()["additionalContext"]


def test_the_store_of_the_last_release_opens_whole(box):
    with Release(box, RELEASES["0.2.0"]):
        before = a_day(box)
        box.run("budget", "defer")
        cards, turns, stats = box.log(), box.turns(), box.run("stats").out
    assert (box.log(), box.turns(), box.run("stats").out) == (cards, turns, stats)
    assert json.loads(box.run("budget", "--json", status=None).out)["verdict"] == "deferred"
    assert "mistake" in box.prompt()["additionalContext"]
    box.restore("--back", 2)
    assert box.tree() == before
    assert not (box.cache / ".blobs").exists() and not (box.state / "trees").exists()


@pytest.mark.parametrize("commit", RELEASES.values(), ids=RELEASES)
def test_after_an_upgrade_in_the_real_client_old_and_new_prompts_go_back(box, client_binary, commit):
    box.commit(FILES)
    before = box.tree()
    client = Client(box, client_binary)
    with Release(box, commit):
        box.run("install")
        client.play(read(box.project / "a"), edit(box.project / "a", "one", "two"), bash("sed -i s/bee/wasp/ b; rm c"))
        old = box.log()
    box.run("install")
    client.play(write(box.project / "new", "new\n"), flags=["--continue"])
    assert len(old) == 3 and [{key: card[key] for key in old[0]} for card in box.log()[:3]] == old
    client.play(prompt="/rollback --back 2 --yes", flags=["--continue"])
    assert box.tree() == before


def test_a_kill_during_the_migration_loses_nothing(rough_box):
    box = rough_box
    with Release(box, RELEASES["0.2.0"]):
        before = a_day(box)
        cards = box.log()
    saved = box.root.with_name("saved")
    subprocess.run(["cp", "-a", box.root, saved], check=True)
    dies = """
hooks.IMPORT_BATCH_SECONDS = 0.005
left = [{}]
def audit(event, arguments):
    left[0] -= event in ("os.link", "os.remove", "os.rmdir")
    if left[0] < 0:
        os._exit(9)
sys.addaudithook(audit)
"""
    for at in (0, 3, 60, 125, 140, 200):
        shutil.rmtree(box.root)
        subprocess.run(["cp", "-a", saved, box.root], check=True)
        box.run("log", prelude=dies.format(at), status=9)
        assert box.log() == cards, at
        box.restore("--back", 2)
        assert box.tree() == before, at


def test_changes_that_come_before_the_import_has_finished_stay_the_newest(box):
    with Release(box, RELEASES["0.2.0"]):
        a_day(box)
    box.prelude = "hooks.IMPORT_SECONDS = -1; hooks.start_finisher = print = lambda *_: None"
    box.prompt("third")
    box.tool_write("newest", "x\n")
    assert [turn["prompt"] for turn in box.turns()] == ["third", "second", "first"]


def test_the_upgrade_seals_or_drops_the_copies_of_secrets(box):
    box.commit(FILES)
    box.fill({".mcp.json": f'{{"key": "{TOKEN}", "port": 1}}\n', "idle.local": f"{TOKEN}\n"})
    before = box.tree()
    with Release(box, RELEASES["0.2.0"]):
        box.prompt()
        box.tool_edit(".mcp.json", f'{TOKEN}", "port": 1', f'{TOKEN}", "port": 2')
        assert TOKEN in box.run("log").out
    assert TOKEN not in box.run("log").out and TOKEN.encode() not in box.stored()
    box.restore()
    assert box.tree() == before


def test_what_a_copy_that_is_still_vendored_records_is_taken_in_and_it_sweeps_none_of_ours(box):
    box.commit(FILES)
    before = box.tree()
    box.prompt("new")
    box.tool_bash("rm a")
    with Release(box, RELEASES["0.2.0"]):
        box.configure(record={"max_megabytes": 1})
        box.send("SessionStart", source="resume")
        box.prompt("old")
        box.tool_bash("rm b")
    box.restore("--back", 2)
    assert box.tree() == before


@pytest.mark.parametrize("damage", ["all", "middle", "removed"])
def test_a_damaged_database_is_set_aside_and_rebuilt_from_the_spool(rough_box, damage):
    box = rough_box
    before = a_day(box)
    cards = box.log()
    box.sql("PRAGMA wal_checkpoint(TRUNCATE)")
    path = box.state / "timeline.db"
    data = path.read_bytes()
    path.write_bytes(b"x" * len(data) if damage == "all" else data[:8192].ljust(len(data), b"x"))
    if damage == "removed":
        path.unlink()
    time.sleep(0.01)
    box.send("SessionStart", source="resume")
    assert [{**card, "time": 0} for card in box.log()] == [{**card, "time": 0} for card in cards]
    assert ("set aside and rebuilt" in box.run("doctor", status=None).out) == (damage != "removed")
    box.restore("--back", 2)
    assert box.tree() == before


def test_a_later_releases_database_is_left_alone(rough_box):
    rough_box.tool_write("a", "x\n")
    with sqlite3.connect(rough_box.state / "timeline.db") as database:
        database.execute("PRAGMA user_version = 3")
    database.close()
    assert "later release" in rough_box.run("log", status=3).err
    assert rough_box.sql("SELECT count(*) FROM change") == [(1,)]
