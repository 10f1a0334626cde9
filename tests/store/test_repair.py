"""A database that is damaged or missing is replaced from its backup, and the person is told what that lacks."""

import pytest
from worker import served_by_worker

FILES = {"a": "one\n", "b": "bee\n", "notes": "the person's\n"}


def spoil(box, damage):
    box.sql("PRAGMA wal_checkpoint(TRUNCATE)")
    path = box.state / "timeline.db"
    data = path.read_bytes()
    path.write_bytes({"all": b"x" * len(data), "middle": data[:8192].ljust(len(data), b"x")}.get(damage, b""))
    if damage == "removed":
        path.unlink()


@pytest.fixture
def box(rough_box):
    rough_box.commit(FILES)
    rough_box.prompt("first")
    return rough_box


@pytest.mark.parametrize("damage", ["all", "middle", "emptied", "removed"])
def test_the_history_the_persons_changes_and_the_reviews_marks_all_stay(box, damage):
    before = box.tree()
    box.tool_bash("echo two > a; echo wasp > b")
    box.send("Stop")
    (box.project / "notes").unlink()
    box.prompt("second")
    box.send("Stop")
    box.run("review", "keep", "a")
    shown = [box.log(), box.log("--deleted"), box.run("review").out]
    spoil(box, damage)
    assert "backup" in box.prompt("third")["systemMessage"]
    assert [box.log(), box.log("--deleted"), box.run("review").out] == shown
    assert ("was damaged at" in box.run("doctor", status=None).out) == (damage in ("all", "middle"))
    box.restore()
    box.restore("notes")
    assert box.tree() == before


def test_what_the_backup_lacks_is_a_gap_and_what_is_still_stored_comes_back(box):
    box.tool_bash("rm a")
    spoil(box, "all")
    box.send("Stop")
    assert "was not all recorded" in str(box.restore("--include-uncertain", status=1)["left"])
    assert box.read("a") == "one\n"


def test_a_database_that_fails_its_check_does_not_replace_the_backup(box):
    box.tool_bash("rm a")
    box.send("Stop")
    cards = box.log()
    box.sql("PRAGMA wal_checkpoint(TRUNCATE)")
    (page,) = box.sql("SELECT rootpage FROM sqlite_master WHERE name = 'reversal'")[0]  # No event reads that.
    with (box.state / "timeline.db").open("r+b") as file:
        file.seek((page - 1) * 4096)
        file.write(b"x" * 4096)
    box.prompt("second")
    assert box.log() == cards and box.sql("PRAGMA quick_check") == [("ok",)]


def test_without_a_backup_the_person_is_told_and_the_spool_gives_what_it_has(box):
    box.tool_bash("rm a")
    (box.state / "timeline.db.backup").write_bytes(b"x" * 9000)
    spoil(box, "all")
    assert "there was no backup" in box.prompt("second")["systemMessage"]
    box.restore()
    assert box.read("a") == "one\n"


def test_a_large_database_is_backed_up_in_the_background(box):
    backup = box.state / "timeline.db.backup"
    backup.unlink()
    box.prelude = "hooks.MAX_QUICK_BACKUP_BYTES = 0; hooks.start_finisher = lambda *_: open('asked', 'w').close()"
    box.send("Stop")
    assert (box.project / "asked").exists() and not backup.exists()
    box.run("hook", "--finish")
    assert backup.exists()


def test_a_database_that_is_deleted_under_a_worker(rough_box):
    box = rough_box
    box.commit({"a": "one\n"})
    with served_by_worker(box):
        box.prompt()
        box.tool_bash("rm a")
        box.send("Stop")
        box.send("PostToolBatch", tool_calls=[])  # The worker has then made the backup.
        for name in ("timeline.db", "timeline.db-wal"):
            (box.state / name).unlink()
        box.restore()
    assert box.read("a") == "one\n"
