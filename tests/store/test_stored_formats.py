"""What earlier releases really stored opens whole, under the same IDs, and can be restored from."""

import json
import re
import shutil
import sqlite3
import subprocess

import pytest
from client import Client, bash, edit, read, write
from releases import RELEASES, release
from sandbox import changed_lines

import agentdoc_hooks as hooks

RECORD = (
    '{"hook_event_name":"FileChange","session_id":"s","cwd":"ROOT","tool_name":"Bash","tool_use_id":"t-1","ts":1,'
    '"agentdoc":{"format":1,"root":"ROOT","feeds":["ROOT"],"turn":"p","command":"sed","before":"file","after":"file",'
    '"before_mode":33261,"after_mode":33188,"path":"ROOT/a"}}\n'
)
TOKEN = "ghp_" + "madeup" * 6
FILES = {"a": "one\n", "b": "bee\n", "c": "sea\n", ".gitignore": "*.local\n.mcp.json\n"}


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


def test_a_store_of_format_1_opens_whole(box):
    with release(box, "0.2.0"):
        before = a_day(box)
        box.run("budget", "defer")
        cards, turns, stats = box.log(), box.turns(), box.run("stats").out
    assert (box.log(), box.turns(), box.run("stats").out) == (cards, [{**turn, "git": []} for turn in turns], stats)
    assert json.loads(box.run("budget", "--json", status=None).out)["verdict"] == "deferred"
    assert "mistake" in box.prompt()["additionalContext"]
    box.restore("--back", 2)
    assert box.tree() == before
    assert not (box.cache / ".blobs").exists() and not (box.state / "trees").exists()


@pytest.mark.parametrize("version", RELEASES)
@pytest.mark.long
def test_after_an_upgrade_in_the_real_client_old_and_new_prompts_go_back(box, client_binary, version):
    box.commit(FILES)
    before = box.tree()
    client = Client(box, client_binary)
    with release(box, version):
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
    with release(box, "0.2.0"):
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
    with release(box, "0.2.0"):
        a_day(box)
    box.prelude = "hooks.IMPORT_SECONDS = -1; hooks.start_finisher = print = lambda *_: None"
    box.prompt("third")
    box.tool_write("newest", "x\n")
    assert [turn["prompt"] for turn in box.turns()] == ["third", "second", "first"]


def test_the_upgrade_seals_or_drops_the_copies_of_secrets(box):
    box.commit(FILES)
    box.fill({".mcp.json": f'{{"key": "{TOKEN}", "port": 1}}\n', "idle.local": f"{TOKEN}\n"})
    before = box.tree()
    with release(box, "0.2.0"):
        box.prompt()
        box.tool_edit(".mcp.json", f'{TOKEN}", "port": 1', f'{TOKEN}", "port": 2')
        assert TOKEN in box.run("log").out
    assert TOKEN not in box.run("log").out and TOKEN.encode() not in box.stored()
    box.restore()
    assert box.tree() == before


def a_full_day(box):
    """Work that leaves something in each table and each state file of format 2. Return the tree from before."""
    box.configure(record={"secrets": ["vault"]})
    box.write(".env", f"KEY={TOKEN}\n")
    before = a_day(box)
    box.run("doc", "new", "chat.md")
    box.prompt("third")
    box.tool_write("long", "".join(f"line {number}\n" for number in range(40)))
    box.run("review", "keep", "long", "a")
    box.tool_bash("sed -i 's/^line \\(1\\|38\\)$/changed/' long; mv b moved; cp .env saved; rm .env")
    box.run("review", "keep", "long", "--hunk", 1)
    box.tool_bash("git checkout -qb side; git add long; git commit -qm agent")
    calls = [box.begin("Bash", {"command": "make"}) for _ in range(2)]
    box.write("contested", "x\n")
    [call.end() for call in calls]
    box.run("budget", "defer")
    box.run("apply", "--key", "once", stdin="--- a\n+++ a\n@@ -1 +1,2 @@\n two\n+again\n")
    box.send("Stop")
    return before


def what_is_shown(box):
    commands = ["log --all --json", "turns --json", "review --json long a c", "blame moved --json", "stats", "doc list"]
    new_field = r', "git": \[.*?\](?=})'
    return [re.sub(new_field, "", box.run(*command.split()).out) for command in commands]


def test_a_store_of_format_2_opens_whole(box):
    with release(box, "0.3.0"):
        before = a_full_day(box)
        shown = what_is_shown(box)
    assert what_is_shown(box) == shown
    assert json.loads(box.run("budget", "--json", status=None).out)["verdict"] == "deferred"
    again = box.run("apply", "--key", "once", "--json", stdin="--- a\n+++ a\n@@ -1 +1,2 @@\n two\n+again\n")
    assert json.loads(again.out)["replayed"]
    assert [path.name for path in box.state.rglob("*.json")] == []
    box.write(box.claude / "agentdoc.json", "{broken")
    box.write("vault", "never stored\n")
    box.prompt("fourth")
    box.tool_bash("echo more >> saved")
    assert TOKEN.encode() not in box.stored() and b"never stored" not in box.stored()
    box.restore("--back", 4, "--include-uncertain", "--force")
    assert {name: box.tree()[name] for name in before} == before and box.git("branch") == "* main\n"


def test_a_call_that_is_running_during_the_upgrade_ends_as_usual(box):
    box.commit(FILES)
    box.write(box.root / "photos/1", "photo\n")
    with release(box, "0.3.0"):
        box.prompt()
        call = box.begin("Bash", {"command": "rm -r a ../photos"})
    box.shell("rm -r a ../photos")
    call.end()
    box.restore()
    assert box.read("a") + box.read("../photos/1") == "one\nphoto\n"


def test_a_kill_while_format_2_is_migrated_loses_nothing(rough_box):
    box = rough_box
    with release(box, "0.3.0"):
        a_day(box)
        cards = box.log()
    for step in ("migrate_calls", "migrate_state", "import_state_files", "remove_format_2_files"):
        box.run("log", prelude=f"hooks.{step} = lambda *_: os._exit(9)", status=9)
    assert box.log() == cards


def test_a_store_of_format_2_can_be_read_where_it_cannot_be_written(box):
    with release(box, "0.3.0"):
        a_day(box)
        cards = box.log()
    assert box.log(prelude="hooks.is_writable = lambda _: False") == cards
    assert box.sql("PRAGMA user_version") == [(2,)]


def test_a_later_releases_database_is_left_alone(rough_box):
    rough_box.tool_write("a", "x\n")
    with sqlite3.connect(rough_box.state / "timeline.db") as database:
        database.execute("PRAGMA user_version = 4")
    database.close()
    assert "later release" in rough_box.run("log", status=3).err
    assert rough_box.sql("SELECT count(*) FROM change") == [(1,)]
