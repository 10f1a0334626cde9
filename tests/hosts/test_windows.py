"""Windows' paths and commands, read through `ntpath`."""

import json
import ntpath
import os
import types

import pytest
from tools import program

import agentdoc_hooks as hooks


@pytest.fixture
def as_windows(monkeypatch):
    monkeypatch.setattr(hooks, "os", types.SimpleNamespace(**{**vars(os), "name": "nt", "sep": "\\", "path": ntpath}))


@pytest.mark.parametrize(
    "command", ["echo > src/a.txt", "rm /c/work/src/a.txt", "rm C:/work/src/*.txt", "cd /c/work && rm -r src"]
)
def test_a_command_names_a_file_in_any_spelling(as_windows, command):
    assert hooks.wrote(command, r"C:\work\src\a.txt", cwd=r"C:\work", home=r"C:\Users\me")
    assert not hooks.wrote(command, r"C:\work\b.txt", cwd=r"C:\work", home=r"C:\Users\me")


@pytest.mark.parametrize("path", [r"C:\work\.git\config", "work/.GIT/config", r"work\GIT~1\config", "work/.git./x"])
def test_gits_own_files_in_any_spelling(path):
    assert hooks.is_gits_own(path) and not hooks.is_gits_own(path.lower().replace("git", "github"))


def test_a_vendored_bridge_finds_the_launcher_from_a_folder_with_backslashes(box):
    client = {"plugin": {"root": r"C:\skills\work\.claude\skills\agentdoc"}}
    box.write("bridge.mjs", hooks.bridge_script() + f"console.log(launch({json.dumps(client)}).join(' '));")
    done = box.spawn([program("node"), "bridge.mjs"])
    assert done.out == r"python -I -S -X utf8 C:\skills\work\.claude/hooks/agentdoc_hooks.sh" + "\n"


@pytest.mark.parametrize(
    "command, effect",
    [
        (r"Remove-Item -Recurse -Force .\src\a.txt", "deletes"),
        (r"Set-Location src; del a.txt", "deletes"),
        (r"Get-Content b | Set-Content -Path src\a.txt", "overwrites"),
        (r"Move-Item src\a.txt -Destination b", "moves"),
        (r"Get-ChildItem src | Select-String a", None),
    ],
)
def test_what_a_powershell_command_names(command, effect):
    shell = hooks.follow(hooks.Shell("/work", "/home"), command, is_powershell=True)
    assert (shell.targets.get("/work/src/a.txt"), shell.reads_only) == (effect and hooks.Effect(effect), effect is None)


def test_what_powershell_deletes_outside_the_project_comes_back(box):
    path = box.write(box.home / "notes.txt", "notes\n")
    box.prompt()
    call = box.begin("PowerShell", {"command": f"Remove-Item -Force {path}"})
    path.unlink()
    call.end()
    box.restore()
    assert path.read_text() == "notes\n"
