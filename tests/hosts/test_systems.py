"""Systems that cannot be run here, each with the one fact patched in that sets it apart, and those too old to serve."""

import contextlib
import json
import os
import sqlite3

import pytest
from sandbox import MODULE, PYTHON
from tools import program, unavailable

import agentdoc_hooks as hooks

# Changes the status that the system gives for each file. `listed` says that it comes from a folder's listing.
OTHER_STATUS = """
import contextlib, types
def changed(status, name, listed):
    fields = {{key: getattr(status, key) for key in dir(status) if key.startswith("st_")}}
    fields.update({change})
    if "st_flags" in fields:
        return types.SimpleNamespace(**fields)
    named = {{key: value for key, value in fields.items() if key not in hooks.STATUS_LIST.split()}}
    return os.stat_result((status[0], fields["st_ino"], *status[2:]), named)
class Entry:
    def __init__(self, entry):
        self.entry = entry
    def __getattr__(self, name):
        return getattr(self.entry, name)
    def stat(self, **options):
        return changed(self.entry.stat(**options), self.name, True)
@contextlib.contextmanager
def scandir(folder):
    with os.scandir(folder) as entries:
        yield map(Entry, entries)
lstat = lambda path, **options: changed(os.lstat(path, **options), os.path.basename(path), False)
hooks.os = types.SimpleNamespace(**{{**vars(os), "scandir": scandir, "lstat": lstat}})
"""
AS_MACOS = """
import types
hooks.sys = types.SimpleNamespace(**{**vars(sys), "platform": "darwin"})
hooks.is_on_local_disk = lambda _: True
"""
# The call of macOS that makes a clone, as its manual describes it.
MACOS_CLONES = """
import ctypes, shutil
def fclonefileat(source, folder, target, flags):
    assert (folder, flags) == (-2, 0) and not os.path.exists(target)
    shutil.copy(f"/proc/self/fd/{source}", target)
    return 0
ctypes.CDLL = lambda _: types.SimpleNamespace(fclonefileat=fclonefileat)
os.chflags = lambda *_: None
hooks.MAX_SNAPSHOT_BYTES = hooks.MAX_COPY_BYTES = 2**20
"""
NO_CLONES = "hooks.clone = lambda *_: False"


@pytest.mark.parametrize("change", ['{"st_ino": 0} if listed else {}', '{"st_ino": 0}'], ids=["Windows", "FAT"])
def test_without_inodes_files_of_equal_size_and_time_keep_their_own_bytes(box, change):
    box.prelude = OTHER_STATUS.format(change=change)
    for folder in ("unpacked", "../outside"):
        for number in range(10):
            os.utime(box.write(f"{folder}/{number}", f"{folder[-5:]} {number}\n"), (1e9, 1e9))
    before = box.picture(), box.picture(box.root / "outside")
    box.prompt()
    box.tool_bash("rm -r unpacked ../outside")
    box.restore()
    assert (box.picture(), box.picture(box.root / "outside")) == before


def test_a_file_that_is_only_in_the_cloud_is_asked_about_and_not_fetched(box):
    box.prelude = OTHER_STATUS.format(change='{"st_flags": 0x40000000} if name == "far" else {}')
    box.write("../drive/far", "fetched\n")
    box.prompt()
    for command in ("rm ../drive/far", "rm -r ../drive"):
        reply = box.begin("Bash", {"command": command}).reply
        assert reply["permissionDecision"] == "ask" and "own bin" in reply["permissionDecisionReason"]
    assert b"fetched" not in box.stored()


def test_on_macos_a_large_file_is_cloned_for_the_turn(box):
    box.prelude = AS_MACOS + MACOS_CLONES
    data = box.write("film", os.urandom(2**21)).read_bytes()
    box.prompt()
    box.tool_script("echo spoiled > film")
    box.restore()
    assert (box.project / "film").read_bytes() == data


@pytest.mark.parametrize("system", ["", AS_MACOS + NO_CLONES], ids=["Linux", "macOS"])
def test_a_database_is_left_while_an_idle_program_has_it_open_under_another_name(box, system):
    program("lsof")
    box.prelude = system
    with contextlib.closing(sqlite3.connect(box.project / "shop.db", isolation_level=None)) as first:
        first.execute("CREATE TABLE item (name)")
    before = box.tree()
    box.prompt()
    os.link(box.project / "shop.db", box.root / "mounted.db")
    with contextlib.closing(sqlite3.connect(box.root / "mounted.db", isolation_level=None)) as server:
        call = box.begin("Bash", {"command": "./migrate"})
        server.execute("DROP TABLE item")
        call.end()
        assert "has this database open" in box.run("restore", "--yes", status=1).out and box.tree() != before
    box.restore()
    assert box.tree() == before


def test_a_program_is_never_taken_from_the_working_folder(box, monkeypatch):
    box.write("git", "#!/bin/sh\n").chmod(0o755)
    monkeypatch.chdir(box.project)
    assert hooks.find_program({"PATH": ":."}, "git") == "" != hooks.find_program(box.env, "git")


def test_on_windows_the_settings_go_where_the_client_looks(box):
    prelude = (
        "hooks.SYSTEM = hooks.SYSTEM._replace(profile_variable='USERPROFILE'); hooks.try_sample_edit = lambda *_: ''"
    )
    box.run("install", prelude=prelude, env={"USERPROFILE": str(box.root / "profile")})
    assert (box.root / "profile/.claude/settings.json").exists() and not box.claude.exists()


def test_a_store_on_a_fuse_disk(box, mount):
    mount(box.home, "plain")
    box.write("a", "one\n")
    box.run("install")
    box.prompt()
    box.tool_bash("rm a")
    box.restore()
    assert box.read("a") == "one\n" and box.sql("PRAGMA journal_mode") == [("delete",)]


def test_a_store_that_cannot_be_opened_fails_the_install(rough_box):
    rough_box.write(rough_box.home / ".local/state", "not a folder")
    assert "nothing can be recorded" in rough_box.run("install", status=3).err


@pytest.mark.parametrize("version, mode, decision", [("2.1.210", "auto", "deny"), ("2.1.211", "auto", "ask")])
def test_an_older_clients_auto_mode_cannot_wave_the_question_through(box, version, mode, decision):
    box.write("../chat.jsonl", json.dumps({"type": "user", "version": version}) + "\n")
    call = box.begin("Bash", {"command": "rm -rf ../home"}, permission_mode=mode)
    assert call.reply["permissionDecision"] == decision


@pytest.fixture
def old_python(box):
    """A vendored install, and a PATH whose `python3` is 3.8."""
    folder = box.root / "bin"
    folder.mkdir()
    found = box.spawn([program("python3.8"), "-c", "import sys; print(sys.executable)"])  # It may be a shim of pyenv's.
    (folder / "python3").symlink_to(found.out.strip() or unavailable(f"python3.8 does not start: {found.err}"))
    box.install("--project")
    box.prepare_for_client()
    box.env["PATH"] = str(folder)
    return folder


def event(box, name):
    return box.spawn(["/bin/sh", "-c", box.registered(box.project / ".claude")], json.dumps(box.payload(name)))


def test_too_old_a_python_says_so_once_a_session(box, old_python):
    assert "Python 3.9 or later" in json.loads(event(box, "SessionStart").out)["systemMessage"]
    assert event(box, "UserPromptSubmit").out == ""
    done = box.spawn([old_python / "python3", MODULE, "install"])
    assert done.returncode and "Python 3.9 or later" in done.err and "Traceback" not in done.err


def test_a_newer_python_under_another_name_is_found(box, old_python):
    (old_python / "python3.9").symlink_to(PYTHON)
    assert "3.9 or later" not in event(box, "SessionStart").out
    assert (box.state / "timeline.db").exists()


def test_too_old_an_sqlite_says_so(box):
    script = f"import runpy, sqlite3; sqlite3.sqlite_version_info = (3, 7); runpy.run_path({str(MODULE)!r})"
    done = box.spawn([PYTHON, "-c", script], json.dumps(box.payload("SessionStart")))
    assert "sqlite3 3.9 or later" in json.loads(done.out)["systemMessage"]


@pytest.mark.parametrize("is_on", [False, True])
def test_doctor_says_whether_the_sandbox_is_on(box, is_on):
    box.write(box.claude / "settings.json", json.dumps({"sandbox": {"enabled": is_on}}))
    box.install()
    (line,) = (line for line in box.run("doctor").out.splitlines() if line.split()[1] == "sandbox")
    assert line.split()[:3] == (["ok", "sandbox", "on,"] if is_on else ["warn", "sandbox", "off,"])
