"""A kill, or a disk that fills, at each write: no file of the user's is half written, and the next event works."""

import json
import resource
import shutil

import pytest
from sandbox import changed_lines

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
@pytest.mark.parametrize("scene", [before_an_edit, after_an_edit, after_a_command, apply, undo, install])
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
        assert changed_lines(box.log()[-1]) == ["+works"], at
        if "FAULT" not in done.err and (fault != "short write" or at == 5):
            break
    assert 5 <= at < 199
