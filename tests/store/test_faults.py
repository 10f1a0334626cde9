"""A kill, or a disk that fills, at each write: no file of the user's is half written, and the next event works."""

import json
import resource
import shutil
import subprocess

import pytest
from sandbox import LONG, changed_lines

# Counts each operation that changes the disk, and from the chosen one on, dies or reports that the disk is full.
FAULT = """
count = [0]
def audit(event, arguments):
    creates = event == "open" and isinstance(arguments[0], str) and arguments[2] & os.O_CREAT
    if creates or event in ("os.rename", "os.mkdir", "os.symlink", "os.link", "os.chmod", "os.remove", "os.rmdir"):
        count[0] += 1
        if count[0] == {at}:
            os.write(2, b"FAULT")
        if count[0] >= {at} and {kill}:
            os._exit(9)
        if count[0] >= {at} and (creates or event in ("os.mkdir", "os.symlink") or count[0] == {at}):
            raise OSError(28, "No space left on device")
hooks.try_sample_edit = lambda *_: ""
sys.addaudithook(audit)
"""
OLD, NEW = "old\n" * 300, "new\n" + "old\n" * 299


def event(box, name):
    arguments = {"file_path": str(box.project / "a.md"), "old_string": "old", "new_string": "new"}
    return [], json.dumps(box.payload(name, "Edit", tool_input=arguments, tool_use_id="faulty"))


def before_an_edit(box):
    return event(box, "PreToolUse")


def after_an_edit(box):
    box.run("doc", "add", "a.md")
    box.prompt()
    box.run(stdin=event(box, "PreToolUse")[1])
    box.write("a.md", NEW)
    return event(box, "PostToolUse")


def after_a_command(box):
    call = box.begin("Bash", {"command": "sed -i 1s/old/new/ a.md"})
    box.write("a.md", NEW)
    return [], json.dumps(box.payload("PostToolUse", "Bash", **call.fields))


def first_checkpoint(box):
    return [], json.dumps(box.payload("UserPromptSubmit"))


def apply(box):
    return ["apply", "--key", "k"], "".join(f"--- {n}\n+++ {n}\n@@ -1 +1 @@\n-old\n+new\n" for n in ("a.md", "b"))


def undo(box):
    box.tool_bash("sed -i 1s/old/new/ a.md b")
    return ["undo", "--turn", "--yes"], ""


def install(box):
    return ["install"], ""


def users_files(box):
    paths = [box.project / "a.md", box.project / "b", box.claude / "settings.json"]
    return [path.read_bytes() for path in paths]


@pytest.mark.parametrize(
    "fault", [pytest.param("kill", marks=pytest.mark.long), pytest.param("full", marks=pytest.mark.long), "short write"]
)
@pytest.mark.parametrize(
    "scene", [before_an_edit, after_an_edit, first_checkpoint, after_a_command, apply, undo, install]
)
def test_at_each_write(rough_box, scene, fault):
    box = rough_box
    for name, text in (("a.md", OLD), ("b", OLD), (box.claude / "settings.json", '{"model": "opus"}')):
        box.write(name, text)
    arguments, stdin = scene(box)
    saved, before = shutil.copytree(box.root, box.root.with_name("saved")), users_files(box)
    box.run(*arguments, stdin=stdin)
    after = users_files(box)
    for at in range(1, 200):
        shutil.rmtree(box.root)
        shutil.copytree(saved, box.root)
        if fault == "short write":
            limit = {"preexec_fn": lambda size=7**at: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))}
            done = box.run(*arguments, stdin=stdin, status=None, **limit)
        else:
            done = box.run(*arguments, stdin=stdin, status=None, prelude=FAULT.format(at=at, kill=fault == "kill"))
        assert all(now in (old, new) for now, old, new in zip(users_files(box), before, after)), at
        if fault != "kill":
            assert done.returncode in ((0, 3) if arguments else (0,)) and users_files(box) in (before, after), at
        box.tool_write("next", "works\n")
        assert changed_lines(box.log("next")[-1]) == ["+works"], at
        if "FAULT" not in done.err and (fault != "short write" or at == 5):
            break
    assert 5 <= at < 199


def faults(box, arguments, stdin, fault):
    """Run the program with a fault at each of its writes in turn, each time from the same start."""
    saved = box.root.with_name("saved")
    subprocess.run(["cp", "-a", box.root, saved], check=True)
    for at in range(1, 400, 1 if LONG else 7):
        shutil.rmtree(box.root)
        subprocess.run(["cp", "-a", saved, box.root], check=True)
        done = box.run(*arguments, stdin=stdin, status=None, prelude=FAULT.format(at=at, kill=fault == "kill"))
        if "FAULT" not in done.err:
            assert at > 10
            return
        yield at


WRECK = "echo new >> a; rm -r d; echo file > d; rm b; mkdir b; echo new > b/c; mv e f"


@pytest.fixture
def intact(rough_box):
    rough_box.fill({"a": OLD, "b": OLD, "d/x": "x\n", "e": "e\n"})
    rough_box.prompt("an earlier prompt")
    rough_box.tool_write("stays", "kept\n")
    rough_box.prompt()
    return rough_box.picture()


@pytest.mark.parametrize("fault", ["kill", "full"])
def test_a_restore_that_is_cut_off_finishes_when_it_is_run_again(rough_box, intact, fault):
    box = rough_box
    box.tool_script(WRECK)
    wrecked = box.picture()
    turn = box.turn
    for at in faults(box, ["restore", "--yes"], "", fault):
        for name, now in box.picture().items():
            assert ".agentdoc-" in name or now in (intact.get(name), wrecked.get(name)), (at, name)
        box.restore("--to", turn, status=None)
        assert box.picture() == intact, at


@pytest.mark.parametrize("fault", ["kill", "full"])
def test_a_checkpoint_that_is_cut_off_is_made_good_by_the_next(rough_box, intact, fault):
    box = rough_box
    call = box.begin("Bash", {"command": "npm run task"})
    box.shell(WRECK)
    for at in faults(box, [], json.dumps(box.payload("PostToolUse", "Bash", **call.fields)), fault):
        box.send("Stop")
        box.restore()
        assert box.picture() == intact, at
