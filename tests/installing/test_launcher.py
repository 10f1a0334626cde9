"""One script starts the module for every agent and for people, and no entry blocks anyone."""

import json
import os
import shutil

import pytest
from sandbox import MODULE, PYTHON, ROOT, released_source
from test_install import works
from tools import program

HOSTS = ["claude", "codex", "gemini", "copilot"]


@pytest.fixture
def shortcut(box):
    box.env["PATH"] += f":{box.home}/.local/bin"
    return box.home / ".local/bin/agentdoc-hooks"


def commands_under(folder):
    paths = [path for path in folder.rglob("*.json") if "backup" not in path.name]
    tables = [json.loads(path.read_bytes()).get("hooks") for path in paths]
    groups = [group for table in tables if isinstance(table, dict) for group in table.get("SessionStart", ())]
    return {hook["command"] for group in groups for hook in group["hooks"]}


def test_the_command_is_put_on_the_path_and_taken_off_again(box, shortcut):
    told = box.run("install").out
    assert "/rollback" in told and "\n  agentdoc-hooks log\n" in told
    box.tool_write("a", "hello\n")
    assert "+hello" in box.shell("agentdoc-hooks log") and list(box.cache.rglob("agentdoc_hooks*.pyc"))
    assert "usage: agentdoc-hooks" in box.shell("agentdoc-hooks --help")
    assert box.spawn([shortcut, "undo", "00000000"]).returncode == 1
    box.run("uninstall")
    assert not shortcut.exists()


def test_a_message_names_the_short_command(box, shortcut):
    box.run("install")
    reply = box.spawn([shortcut], json.dumps({"agentdoc_request": "command", "args": "watch"})).out
    assert json.loads(reply)["text"].endswith(": agentdoc-hooks watch")


def test_anothers_command_of_that_name_stays(box, shortcut):
    box.write(shortcut, "theirs")
    box.run("install")
    box.run("uninstall")
    assert shortcut.read_text() == "theirs"


def test_a_folder_that_is_not_on_the_path_gets_no_command(box):
    box.run("install")
    assert not (box.home / ".local/bin").exists()


def test_without_its_module_a_command_says_so_and_an_event_passes(box, shortcut):
    box.install()
    (box.claude / "hooks" / MODULE.name).unlink()
    assert "is missing" in box.spawn([shortcut, "log"]).err and not works(box, box.registered())


def test_without_any_python_an_event_passes(box):
    box.install("--project")
    done = box.spawn(["/bin/sh", ".claude/hooks/agentdoc_hooks.sh", "hook"], "{}", {"PATH": "/nowhere"})
    assert (done.returncode, done.out) == (0, "")


def test_a_launcher_that_git_gave_crlf_endings(box):
    box.install("--project")
    script = box.project / ".claude/hooks/agentdoc_hooks.sh"
    script.write_bytes(script.read_bytes().replace(b"\n", b"\r\n"))
    assert works(box, box.registered(box.project / ".claude"))


def test_without_sh_on_the_path(box):
    folder = box.root / "bin"
    folder.mkdir()
    (folder / "git").symlink_to(shutil.which("git"))
    box.env["PATH"] = str(folder)
    box.run("install")
    box.run("doctor")
    assert "needs `sh`" in box.run("install", "--host", "codex", status=3).err


def test_the_last_releases_entries_run_the_new_module_and_are_replaced_by_an_install(box):
    if not (source := released_source("969baf3")):
        pytest.skip("the history is missing")
    assert box.spawn([PYTHON, box.write(box.root / "old" / MODULE.name, source), "install"]).returncode == 0
    box.write(box.claude / "hooks" / MODULE.name, MODULE.read_bytes())
    assert works(box, box.registered())
    box.run("install")
    assert commands_under(box.claude) == {box.registered()} and len(box.registered()) < 60 + len(str(box.claude)) + 20


def test_copilots_file_has_its_version_and_goes_whole(box):
    box.run("install", "--host", "copilot")
    path = box.home / ".copilot/hooks/agentdoc.json"
    assert json.loads(path.read_bytes())["version"] == 1
    box.run("uninstall", "--host", "copilot")
    assert not path.exists()


@pytest.mark.long
def test_no_entry_fails_in_powershell(box):
    for host in HOSTS:
        box.install("--host", host)
        box.install("--host", host, "--project")
    box.prepare_for_client()
    box.write("shipped/example.json", (ROOT / "settings.example.json").read_bytes())
    box.write("shipped/plugin.json", (ROOT / ".claude-plugin/hooks.json").read_bytes())
    commands = commands_under(box.home) | commands_under(box.project)
    quiet = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
    quiet.update(DOTNET_SYSTEM_GLOBALIZATION_INVARIANT="1", DOTNET_ROOT=os.environ.get("DOTNET_ROOT"))
    assert len(commands) == 10
    for command in commands:
        for path in (box.env["PATH"], "/nowhere"):
            script = f"$env:PATH = '{path}'; {command}"
            env = {**quiet, "PATH": os.environ["PATH"]}
            done = box.spawn([program("pwsh"), "-NoProfile", "-NonInteractive", "-Command", script], "{}", env)
            assert (done.returncode, done.out) == (0, ""), command + done.err
