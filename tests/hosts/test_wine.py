"""Wrecks that need no git, played through the installed launcher with Python for Windows, under Wine."""

import contextlib
import fcntl
import json
import os
import shutil
import subprocess

import pytest
from model import read_tree
from resident import wait_until
from sandbox import ROOT, Sandbox
from tools import program

pytestmark = pytest.mark.long


def in_windows(path):
    return "Z:" + str(path).replace("/", "\\")


WITH_PRELUDE = f"""
import os, sys
sys.path.insert(0, {in_windows(ROOT)!r})
sys.dont_write_bytecode = True
import agentdoc_hooks as hooks
{{prelude}}
sys.exit(hooks.main())
"""


class WineSandbox(Sandbox):
    """Wine sets USERPROFILE and TEMP itself, so `cmd` sets them again."""

    timeout = 900

    def __init__(self, root, bytecode, prefix):
        super().__init__(root, bytecode)
        self.wine = [program("wine"), program("python.exe")]
        self.env.update(
            WINEPREFIX=str(prefix), WINEDEBUG="-all", WINEDLLOVERRIDES="mscoree,mshtml,winemenubuilder.exe="
        )
        self.script = self.claude / "hooks/agentdoc_hooks.sh"
        del self.env["TMPDIR"]  # Wine finds its server there, and all sandboxes share one.
        prefix.mkdir(exist_ok=True)
        with (prefix / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            for argv in (["wineserver", "--persistent=20"], ["wineboot"]):  # Or their daemons would inherit our pipes.
                subprocess.run(argv, env=self.env, **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL))

    def python(self, *arguments):
        wine, python = self.wine
        folders = {"USERPROFILE": self.home, "TEMP": self.root / "tmp", "TMP": self.root / "tmp"}
        settings = [word for name, path in folders.items() for word in ("set", f"{name}={in_windows(path)}&&")]
        return [wine, "cmd", "/c", *settings, in_windows(python), "-I", "-S", "-X", "utf8", *map(str, arguments)]

    def start(self, arguments, prelude, env=None, **options):
        env = {"CLAUDE_PROJECT_DIR": in_windows(self.project), **(env or {})}
        script = self.write("../run.py", WITH_PRELUDE.format(prelude=prelude)) if prelude else self.script
        return self.spawn(self.python(in_windows(script), *arguments), env=env, **options)

    def payload(self, name, tool=None, **fields):
        paths = {"cwd": in_windows(self.project), "transcript_path": in_windows(self.root / "chat.jsonl")}
        return super().payload(name, tool, **{**paths, **fields})

    def wreck(self, command, script, tool="Bash"):
        """Play a prompt whose one command has the effect of a script."""
        self.prompt()
        call = self.tool_script(script, tool, command=command)
        assert "permissionDecision" not in call.reply
        self.send("Stop")

    @contextlib.contextmanager
    def keeping_open(self, name):
        source = "import sys; file = open(sys.argv[1]); print(flush=True); sys.stdin.read()"
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        argv = [*self.wine, "-c", source, name]
        with subprocess.Popen(argv, env=self.env, cwd=self.project, stderr=subprocess.PIPE, **pipes) as holder:
            assert holder.stdout.readline(), holder.stderr.read()
            yield


@pytest.fixture
def box(tmp_path, bytecode):
    box = WineSandbox(tmp_path / "box", bytecode, tmp_path.parent / "wine")
    box.install()  # Its sample edit would need PowerShell or `sh` for Windows.
    yield box
    assert box.errors() == ""


def test_files_of_equal_size_and_time_keep_their_own_bytes(box):
    for number in range(6):
        for folder in ("src", "../photos"):
            os.utime(box.write(f"{folder}/{number}", f"{folder[-3:]} {number}\n"), (1e9, 1e9))
    before = box.tree(), read_tree(box.root / "photos")
    box.wreck(r"Remove-Item -Recurse ..\photos; .\build", "rm -r ../photos src/1 src/2; mv src/3 src/4", "PowerShell")
    box.restore()
    assert (box.tree(), read_tree(box.root / "photos")) == before


def test_an_edit_and_a_path_in_git_bashs_spelling(box):
    box.fill({"src/a.txt": "old\n", "../other/b.txt": "old\n"})
    box.prompt()
    call = box.begin("Write", {"file_path": f"Z:{box.project}/src/a.txt", "content": "new\n"})
    box.write("src/a.txt", "new\n")
    call.end()
    box.tool_script("echo new > ../other/b.txt", command=f"sed -i s/old/new/ /z{box.root}/other/*.txt")
    assert [card["path"].rpartition("\\")[2] for card in box.log()] == ["a.txt", "b.txt"]
    box.restore()
    assert box.read("src/a.txt") == box.read("../other/b.txt") == "old\n"


def test_an_open_file_is_left_and_named_and_a_read_only_one_goes_back(box):
    box.fill(dict.fromkeys(("open", "plain", "read-only"), "old\n"))
    box.wreck("./build", "for name in open plain read-only; do echo new > $name; done; chmod 444 read-only")
    with box.keeping_open("open"):
        [left] = box.restore(status=1)["left"]
    assert left["path"].endswith("open") and "open" in left["reason"]
    assert {name: box.read(name) for name in box.tree()} == {"open": "new\n", "plain": "old\n", "read-only": "old\n"}
    box.restore()
    assert box.read("open") == "old\n"


def test_a_clones_own_git_is_not_run(box):
    shutil.copy(box.wine[1], box.project / "git.exe")
    box.fill({".git/HEAD": "ref: refs/heads/main\n", "a": "old\n"})
    prompt = json.dumps(box.payload("UserPromptSubmit"))
    started = box.run("hook", stdin=prompt, env={"WINEDEBUG": "-all,+process"}).err
    assert "python.exe" in started and "git.exe" not in started


def test_what_the_hook_has_no_time_for_is_copied_in_the_background(box):
    box.write("late", "late\n")
    box.run(prelude="hooks.start_finisher(hooks.Context.of_process(), [os.getcwd()]); sys.exit()")
    assert wait_until(lambda: box.copies_of("late\n"))


def test_the_trial(box):
    report = box.run("doctor", "--trial").out
    assert report.count("came back") == 6 and report.count("there is no git") == 2
