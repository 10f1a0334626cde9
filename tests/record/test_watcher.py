"""A worker visits only what it has heard of, and misses nothing by that. Some commands need no walk anywhere."""

import mmap
import os
import sys
import time

import pytest
from worker import NO_INOTIFY, served_by_worker

# Notes each folder that a walk reads.
COUNTING = """
def statuses_in(folder, read=hooks.statuses_in):
    with open(os.environ["TMPDIR"] + "/read", "a") as log:
        print(folder, file=log)
    return read(folder)
hooks.statuses_in = statuses_in
"""
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has inotify")


@pytest.fixture(params=["", NO_INOTIFY], ids=["inotify", "polling"])
def project(box, request):
    box.prelude = COUNTING + request.param
    box.commit({"src/a": "a\n", "src/deep/b": "b\n", "other/c": "c\n", "dev.db": "rows\n", ".gitignore": "out/\n"})


def folders_read(box):
    log = box.root / "tmp/read"
    folders = log.read_text().split() if log.exists() else []
    log.write_text("")
    return set(box.names(folders))


def changed(box):
    return box.names(card["path"] for card in box.log())


def test_a_step_reads_no_untouched_folder_and_a_turns_ends_read_all(box, project):
    with served_by_worker(box):
        time.sleep(0.05)
        box.prompt()
        assert "other" in folders_read(box)
        box.tool_script("echo new > src/deep/b; rm src/a")
        assert ("other" in folders_read(box), changed(box)) == (False, ["src/a", "src/deep/b"])
        box.send("Stop")
        assert "other" in folders_read(box)


@pytest.mark.parametrize(
    "scripts",
    [
        ["mkdir -p new/er; echo 1 > new/er/d", "echo 2 > new/er/d"],
        ["mv src lib", "echo 2 > lib/deep/b"],
        ["mv src ../away; mv other src", "echo 2 > src/c; echo 2 > ../away/a"],
        ["rm -r src; echo file > src", "rm src; mkdir src; echo 1 > src/a"],
        ["cp -a . ../copy; cd ..; mv project old; mv copy project", "echo 2 > src/a"],
        ["mkdir many; cd many; seq 6000 | xargs touch; echo 1 > ../src/a", "rm -r many; echo 2 > other/c"],
    ],
    ids=["new folder", "renamed folder", "replaced folder", "file for a folder", "replaced project", "overflow"],
)
def test_each_step_is_recorded_at_its_own_end(box, project, scripts):
    with served_by_worker(box):
        box.prompt()
        for script in scripts:
            box.tool_script(script)
        count = box.sql("SELECT count(*) FROM change")
        box.send("Stop")
        assert box.sql("SELECT count(*) FROM change") == count != [(0,)]


def test_writes_that_send_no_event(box, project):
    os.link(box.project / "src/a", box.root / "alias")
    with served_by_worker(box), open(box.project / "dev.db", "r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        box.prompt()
        call = box.begin("Bash", {"command": "make"})
        mapped[:4] = b"ROWS"
        box.shell("echo new > ../alias")
        call.end()
        assert changed(box) == ["dev.db", "src/a"]


def test_a_write_through_a_new_link_is_its_commands_at_the_turns_end(box, project):
    with served_by_worker(box):
        box.prompt()
        box.tool_script("ln src/a ../alias; echo new > ../alias; sleep 0.05")
        box.send("Stop")
    assert box.names(box.restore()["restored"]) == ["src/a"]


@linux_only
def test_with_too_few_watches_it_gives_them_all_back_and_polls(box, project):
    with served_by_worker(box, "hooks.WATCHES_SHARE = 1e-9") as process:
        box.prompt()
        box.tool_script("echo new > src/deep/b")
        folders_read(box)
        box.tool_script("echo new > src/a")
        assert ("other" in folders_read(box), changed(box)) == (False, ["src/a", "src/deep/b"])
        handles = [os.readlink(entry) for entry in os.scandir(f"/proc/{process.pid}/fd")]
        assert "anon_inode:inotify" not in handles


@pytest.mark.parametrize(
    "trouble",
    [
        "",
        "def fork(): raise OSError(11, 'no more processes')\nos.fork = fork",
        "os.register_at_fork(after_in_child=lambda: os._exit(1))",
    ],
    ids=["both work", "no second process", "it dies"],
)
def test_two_processes_share_the_polling_of_a_large_project(box, trouble):
    names = [f"folder{number}/file" for number in range(6)]
    box.commit({**dict.fromkeys(names, "old\n"), "untouched/file": "old\n"})
    with served_by_worker(box, "\n".join([COUNTING, NO_INOTIFY, "hooks.MIN_POLLED_BY_TWO = 0", trouble])):
        time.sleep(0.05)
        box.prompt()
        folders_read(box)
        box.tool_script("for file in folder*/file; do echo new > $file; done")
        assert ("untouched" in folders_read(box), sorted(changed(box))) == (False, names)


def test_on_a_fuse_disk_it_walks(box, mount):
    mount(box.project, "plain")
    box.write("a", "one\n")
    with served_by_worker(box):
        box.prompt()
        box.tool_script("echo two > ../project-backing/a")
    assert changed(box) == ["a"]


@pytest.mark.parametrize("command", ["gh pr view 1", "git add -A && git commit -q --allow-empty -m work"])
def test_commands_that_change_no_file_need_no_walk(box, project, command):
    box.prompt()
    folders_read(box)
    box.begin("Bash", {"command": command}).end()
    assert folders_read(box) == set()


@pytest.mark.parametrize("where", ["repository", "user"])
def test_a_commit_hooks_changes_are_that_turns(box, project, where):
    folder = box.project / ".git/hooks" if where == "repository" else box.home / "hooks"
    box.write(folder / "pre-commit", "#!/bin/sh\necho formatted > src/a; sleep 0.05\n").chmod(0o755)
    if where == "user":
        box.git("config", "--global", "core.hooksPath", folder)
    box.prompt("commit")
    box.tool_bash("git commit -q --allow-empty -m work")
    box.send("Stop")
    assert [(card["prompt"], card["uncertain"]) for card in box.log()] == [("commit", where == "user")]
