"""Windows: its paths through `ntpath`, and a day under Wine if TEST_WINDOWS_PYTHON names a `python.exe`."""

import json
import ntpath
import os
import shutil
import types

import pytest
from sandbox import MODULE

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
    if not shutil.which("node"):
        pytest.skip("node is not installed")
    client = {"plugin": {"root": r"C:\skills\work\.claude\skills\agentdoc"}}
    box.write("bridge.mjs", hooks.bridge_script() + f"console.log(launch({json.dumps(client)}).join(' '));")
    done = box.spawn([shutil.which("node"), "bridge.mjs"])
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


DAY = r"""
import json, os, subprocess, sys, time
sys.path.insert(0, sys.argv[1]); sys.dont_write_bytecode = True
import agentdoc_hooks as hooks
root = os.getcwd()
env = {"USERPROFILE": os.path.join(os.path.dirname(root), "home"), "TEMP": os.path.join(os.path.dirname(root), "tmp")}
def send(name, call="", **fields):
    payload = {"hook_event_name": name, "session_id": "s", "prompt_id": "p", "cwd": root, "tool_use_id": call, **fields}
    hooks.dispatch(json.dumps(payload).encode(), hooks.Context(env, root))
def step(call, tool, arguments, action):
    send("PreToolUse", call, tool_name=tool, tool_input=arguments)
    action()
    send("PostToolUse", call, tool_name=tool, tool_input=arguments)
def write(name):
    with open(name, "w") as file:
        file.write("new\n")
def run(*words):
    options = hooks.command_parser(words[0]).parse_args(words[1:])
    options.interactive = options.on_terminal = False
    return list(hooks.COMMANDS[words[0]].run(options, hooks.Context(env, root)).data)
send("UserPromptSubmit", prompt="go")
step("a", "Write", {"file_path": root.replace("\\", "/") + "/src/a.txt", "content": "new"}, lambda: write("src/a.txt"))
elsewhere = "/" + root[0].lower() + root[2:].replace("\\", "/") + "/../other/*.txt"
step("b", "Bash", {"command": f"sed -i s/old/new/ {elsewhere}"}, lambda: write("../other/c.txt"))
hooks.MAX_SPOOL_BYTES = os.path.getsize(hooks.Context(env, root).state_path("events.jsonl")) - 1
with open(hooks.Context(env, root).state_path("events.jsonl")):
    step("c", "Bash", {"command": "make"}, lambda: os.remove("src/b.txt"))
hooks.MAX_SPOOL_BYTES = 2**30
send("Stop")
cards = [os.path.basename(card["path"]) for card in run("log", "--json")]
run("restore", "--yes")
write("../tmp/object")
os.chmod("../tmp/object", 0o444)
hooks.remove_tree("../tmp/object")
with open("../cards", "w") as file:
    json.dump(cards, file)
quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
with subprocess.Popen([sys.executable, "-c", "import time; time.sleep(2)"], **quiet) as other:
    assert hooks.is_running(other.pid)
assert not hooks.is_running(other.pid)
write("late.txt")
hooks.start_finisher(hooks.Context({**os.environ, **env, "HOME": ""}, root), [root])
timeline = hooks.open_timeline(hooks.Context(env, root))
while not timeline.file(os.path.join(root, "late.txt")):
    time.sleep(0.2)
"""


@pytest.mark.skipif("TEST_WINDOWS_PYTHON" not in os.environ, reason="TEST_WINDOWS_PYTHON names no python.exe")
def test_a_day_under_wine(box):
    box.fill({"src/a.txt": "old\n", "src/b.txt": "old\n", "../other/c.txt": "old\n", "../day.py": DAY})
    before = box.tree()
    env = {"WINEPREFIX": str(box.root / "wine"), "WINEDEBUG": "-all"}
    done = box.spawn(["wine", os.environ["TEST_WINDOWS_PYTHON"], "../day.py", f"Z:{MODULE.parent}"], env=env)
    assert done.returncode == 0, done.err
    assert json.loads(box.read("../cards")) == ["a.txt", "c.txt", "b.txt"]
    (box.project / "late.txt").unlink()
    assert box.tree() == before and box.read("../other/c.txt") == "old\n"
    assert not (box.root / "tmp/object").exists()
