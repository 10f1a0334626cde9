"""What going back must never do, and the ways of choosing what goes back."""

import contextlib
import json
import sqlite3
import subprocess
import time
from datetime import datetime

import pytest
from sandbox import PYTHON

SERVER = """
import sqlite3, sys
database = sqlite3.connect("dev.db", isolation_level=None)
database.execute("PRAGMA journal_mode = WAL")
database.execute("CREATE TABLE IF NOT EXISTS item (name TEXT)")
for line in sys.stdin:
    database.execute("INSERT INTO item VALUES (?)", [line.strip()])
    print(flush=True)
"""


@pytest.fixture(autouse=True)
def project(box):
    box.commit({"a": "a\n", "b": "b\n", ".gitignore": "*.db*\n*.csv*\n"})


@contextlib.contextmanager
def server(box, *names):
    """A dev server that has added some rows, and that holds its database open."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([PYTHON, "-c", SERVER], cwd=box.project, env=box.env, bufsize=0, **pipes) as process:
        for name in names:
            process.stdin.write(name.encode() + b"\n")
            process.stdout.readline()
        yield process


def rows(box):
    with contextlib.closing(sqlite3.connect(box.project / "dev.db")) as database:
        assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        return [name for (name,) in database.execute("SELECT name FROM item")]


def good_prompt(box):
    box.prompt("good")
    box.tool_write("a", "good\n")
    box.send("Stop")


def now_as_given():
    time.sleep(0.05)
    moment = datetime.now().isoformat()
    time.sleep(0.05)
    return moment


def test_an_old_log_is_never_put_beside_a_newer_database(box):
    with server(box, "first") as process:
        box.prompt("stop the server")
        call = box.begin("Bash", {"command": "npm run stop"})
        box.write("a", "stopped\n")
        process.stdin.close()
        process.wait()
        call.end()
    box.send("Stop")
    with server(box, *(f"later {number}" for number in range(50))):
        pass
    box.restore("--include-uncertain", status=1)
    assert len(rows(box)) == 51 and box.read("a") == "a\n"


def test_a_database_comes_back_with_its_log(box):
    with server(box, "first", "second") as process:
        process.kill()
    box.prompt()
    box.tool_bash("rm dev.db*")
    box.restore()
    assert rows(box) == ["first", "second"]


@pytest.mark.parametrize("flags", [[], ["--force"]])
def test_a_log_stays_away_while_the_change_to_its_database_is_uncertain(box, flags):
    with server(box, "first", "second") as process:
        process.kill()
    box.prompt()
    script = 'import sqlite3; sqlite3.connect("dev.db").execute("DROP TABLE item").connection.close()'
    box.tool_script(f"{PYTHON} -c '{script}'")
    wrecked = box.picture()
    left = box.restore(*flags, status=1)["left"]
    assert box.picture() == wrecked and len(left) == 3
    box.restore("--include-uncertain")
    assert rows(box) == ["first", "second"]


def test_a_database_in_use_is_not_written(box):
    with server(box, "first"):
        pass
    box.prompt()
    box.tool_bash("rm dev.db")
    with server(box, "second"):
        assert "stop that first" in box.restore("--force", status=1)["left"][0]["reason"]
    assert rows(box) == ["second"]


def test_a_database_by_its_name_when_nothing_else_changed(box):
    with server(box, "first"):
        pass
    box.prompt()
    box.tool_script(f"""{PYTHON} -c 'import sqlite3; sqlite3.connect("dev.db").executescript("DELETE FROM item")'""")
    good_prompt(box)
    box.restore("dev.db")
    assert (rows(box), box.read("a")) == (["first"], "good\n")


def test_saves_while_the_tests_run_stay_unless_the_person_says_so(box):
    good_prompt(box)
    box.prompt("run the tests")
    box.tool_script("echo mine > b; echo mine > c", after=3)
    done = box.run("restore", "--yes", status=1)
    assert [word for word in ("Left b", "Left c", "--include-uncertain", "--back 2") if word not in done.out] == []
    assert (box.read("a"), box.read("b"), box.turns()[0]["undone"]) == ("good\n", "mine\n", False)
    box.restore("--include-uncertain")
    assert (box.read("a"), box.read("b")) == ("good\n", "b\n")


def test_a_wreck_beside_another_sessions_tests_is_not_skipped(box):
    good_prompt(box)
    box.prompt("wreck")
    own = box.begin("Bash", {"command": "sh cleanup.sh"})
    box.session, box.turn, turn = "other", "other-turn", box.turn
    box.prompt("test")
    tests = box.begin("Bash", {"command": "npm test"})
    box.shell("echo wrecked > b")
    tests.end()
    box.session, box.turn = "session-1", turn
    own.end()
    assert box.names(left["path"] for left in box.restore("--session", "session-1", status=1)["left"]) == ["b"]
    box.restore("--session", "session-1", "--include-uncertain")
    assert (box.read("a"), box.read("b")) == ("good\n", "b\n")


def test_a_prompt_that_only_lost_something_is_not_skipped(box):
    box.prelude += "hooks.MAX_SNAPSHOT_BYTES = hooks.MAX_COPY_BYTES = 1000"
    box.write("big.csv", "row\n" * 1000)
    good_prompt(box)
    box.prompt("wreck")
    box.tool_script("rm big.csv")
    done = box.run("restore", "--yes", status=1)
    assert "Left big.csv" in done.out and "--back 2" in done.out and box.read("a") == "good\n"


def test_a_stash_a_restore_and_a_pop_do_not_mark_the_prompt_done(box):
    good_prompt(box)
    box.shell("git commit -qam good")
    box.prompt("wreck")
    box.tool_write("b", "wreck\n")
    box.shell("git stash -q")
    assert "--back 2" in box.run("restore", "--yes").out
    box.shell("git stash pop -q")
    box.restore()
    assert (box.read("a"), box.read("b")) == ("good\n", "b\n")


def test_an_archive_stays_if_its_original_cannot_come_back(box):
    box.prelude += "hooks.MAX_SNAPSHOT_BYTES = hooks.MAX_COPY_BYTES = 1000"
    box.write("big.txt", "row\n" * 1000)
    box.prompt()
    box.tool_script("gzip big.txt")
    box.restore(status=1)
    assert (box.project / "big.txt.gz").exists()


def test_a_path_goes_back_from_the_last_prompt_that_changed_it(box):
    box.prompt()
    box.tool_write("b", "wreck\n")
    good_prompt(box)
    box.restore("b")
    assert (box.read("a"), box.read("b")) == ("good\n", "b\n")


def test_a_path_comes_back_whoever_deleted_it(box):
    box.fill({"notes/one": "one\n", "notes/two": "two\n"})
    good_prompt(box)
    box.shell("rm -r notes")
    assert box.names(card["path"] for card in box.log("--deleted")) == ["notes/one", "notes/two"]
    box.restore("notes")
    assert (box.read("notes/one"), box.read("notes/two"), box.log("--deleted")) == ("one\n", "two\n", [])


def test_at_a_time_brings_back_what_no_call_explains(box):
    good_prompt(box)
    box.write("draft", "draft\n")
    box.prompt()
    before = box.picture()
    moment = now_as_given()
    box.shell("git checkout -q -- .; git clean -fdq")
    box.restore("--at", moment, "a")
    assert box.read("a") == "good\n" and not (box.project / "draft").exists()
    box.restore("--at", moment)
    assert box.picture() == before


def test_one_earlier_prompt_alone(box):
    box.write("a", "".join(f"{number}\n" for number in range(20)))
    box.prompt("first")
    box.tool_edit("a", "3\n", "three\n")
    box.tool_write("new", "new\n")
    box.prompt("second")
    box.tool_edit("a", "15\n", "fifteen\n")
    box.undo("--turn", box.turns()[1]["id"])
    assert ("three" in box.read("a"), "fifteen" in box.read("a"), "new" in box.tree()) == (False, True, False)
    assert [turn["undone"] for turn in box.turns()] == [False, True]


def test_from_above_a_project_that_was_removed(box):
    before = box.picture(), box.git_state()
    box.prompt()
    box.tool_bash(f"cd .. && rm -rf {box.project}")
    assert f"{box.project}, which was removed" in box.run("restore", "--yes", cwd=box.root).out
    assert (box.picture(), box.git_state()) == before


@pytest.fixture
def removed_work_tree(box):
    side = box.root / "side"
    box.git("worktree", "add", "-q", side)
    box.prompt("work")
    box.tool_edit(side / "a", "a\n", "edited\n")
    box.prompt("remove")
    box.tool_bash(f"git worktree remove --force {side}")
    return side


def test_a_removed_work_tree_comes_back_as_one(box, removed_work_tree):
    box.restore()
    assert box.shell("git status --short", cwd=removed_work_tree) == " M a\n"


def test_a_removed_work_trees_patch_applies_to_its_repository(box, removed_work_tree):
    box.git("apply", stdin=box.run("log", "--patch").out)
    assert box.shell("git status --short") == " M a\n" and box.read("a") == "edited\n"


def test_a_fork_has_its_parents_prompts(box):
    box.prompt("first")
    call = box.tool_write("a", "first\n")
    box.session = "fork"
    copied = {"type": "assistant", "message": {"content": [{"type": "tool_use", "id": call.id}]}}
    box.write(box.root / "chat.jsonl", json.dumps(copied) + "\n")
    box.send("SessionStart", source="fork")
    box.prompt("second")
    box.tool_write("b", "second\n")
    box.restore("--back", "2")
    assert (box.read("a"), box.read("b")) == ("a\n", "b\n")
