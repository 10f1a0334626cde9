"""`log --patch`, judged by `git apply`."""

import os
import random
import shutil

import pytest
from sandbox import LONG

NAMES = [
    *("a", "b.txt", "dir", "dir/a", "dir/deep", "dir/deep/c", "a/b", "b/a", "dev/null"),
    *("two words", " edge ", "a b/c d", "tab\there", "new\nline", 'quo"te', "back\\slash", "-dash", "é漢🙂", "bell\a"),
    os.fsdecode(b"latin\xe9"),
]
LINES = [
    "one",
    "two",
    "three",
    "",
    " ",
    "trailing \t",
    "-- a/x",
    "++ b/x",
    "@@ -1 +1 @@",
    "\\ No",
    "é\u2028\x0c",
    "a\rb",
]


def view(root):
    """What a patch can hold of a tree: each link's target, and each file's bytes and executable bit."""
    found = {}
    for parent, folders, files in os.walk(root):
        if ".git" in folders:
            folders.remove(".git")
        for path in (root / parent / name for name in folders + files):
            if path.is_symlink():
                found[path.relative_to(root)] = os.readlink(path)
            elif path.is_file():
                found[path.relative_to(root)] = path.read_bytes(), bool(path.stat().st_mode & 0o100)
    return found


def random_bytes(rng):
    kind = rng.choice(["text", "text", "crlf", "mixed", "empty", "binary", "latin", "utf-16", "bom"])
    if kind == "binary":
        return b"\0" + rng.randbytes(rng.choice([0, 40, 41, 300]))
    endings = {"crlf": ["\r\n"], "mixed": ["\n", "\r\n"]}.get(kind, ["\n"])
    text = "".join(rng.choice(LINES) + rng.choice(endings) for _ in range(0 if kind == "empty" else rng.randrange(25)))
    text += rng.choice(["", "", "unended"]) if text else ""
    encoding = {"latin": "latin-1", "utf-16": "utf-16", "bom": "utf-8-sig"}.get(kind, "utf-8")
    return text.encode(encoding, "replace")


def make_room(root, path):
    """Remove what is at a path, and give it folders to be in."""
    for parent in reversed(path.relative_to(root).parents):
        if (root / parent).is_symlink() or (root / parent).is_file():
            (root / parent).unlink()
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)
    path.parent.mkdir(parents=True, exist_ok=True)


def change_something(rng, root):
    files = sorted(root / name for name, held in view(root).items() if isinstance(held, tuple))
    action = rng.choice(["write", "write", "link", "delete", *["edit", "edit", "chmod", "move", "swap"] * bool(files)])
    path = root / rng.choice(NAMES)
    old = rng.choice(files) if files else None
    if action == "edit":
        lines = old.read_bytes().splitlines(keepends=True)
        at = rng.randint(0, len(lines))
        lines[at : at + rng.randrange(3)] = rng.choice([[], [b"new\n"], [b"new\r\n"], [b"new"]])
        old.write_bytes(b"".join(lines))
    elif action == "chmod":
        old.chmod(old.stat().st_mode ^ 0o111)
    elif action == "swap":
        other = rng.choice(files)
        if other != old:
            old.rename(root / "aside")
            other.rename(old)
            (root / "aside").rename(other)
    elif action == "move":
        old.rename(root / "aside")
        make_room(root, path)
        (root / "aside").rename(path)
    else:
        make_room(root, path)
        if action == "write":
            path.write_bytes(random_bytes(rng))
        elif action == "link":
            path.symlink_to(rng.choice(["b.txt", "nowhere", "two words"]))


def copy_of_project(box):
    """Copy it as a checkout would, without its empty folders, of which a patch can say nothing."""
    copy = shutil.copytree(box.project, box.root / "copy", symlinks=True)
    box.shell("find . -mindepth 1 -type d -empty -not -path './.git/*' -delete", cwd=copy)
    return copy


def apply(box, patch, folder, *options):
    done = box.spawn(["git", "apply", "--whitespace=nowarn", *options], patch, cwd=folder)
    assert done.returncode == 0, done.err + patch.decode("utf-8", "replace")


@pytest.mark.parametrize("seed", range(60 if LONG else 6))
def test_the_patch_leads_from_the_tree_before_to_the_tree_after(box, seed):
    rng = random.Random(seed)
    for _ in range(30):
        change_something(rng, box.project)
    if seed % 2:
        box.commit()
    copy = copy_of_project(box)
    box.prompt()
    for _ in range(3):
        call = box.begin("Bash", {"command": "./script"})
        for _ in range(8):
            change_something(rng, box.project)
        call.end()
    done = box.run("log", "--patch")
    assert done.err == ""
    apply(box, done.stdout, copy)
    assert view(copy) == view(box.project)


@pytest.mark.parametrize("algorithm", ["sha1", "sha256"])
def test_it_applies_in_reverse_and_to_the_index(box, algorithm):
    box.git("init", "-q", f"--object-format={algorithm}")
    box.commit({"text": "a\n", "binary": b"\0a", "gone": b"\0b", "empty": "", "tool": "x\n"})
    before = view(box.project)
    box.prompt()
    box.tool_bash(r"echo b >> text; printf '\0c' | tee new > binary; rm gone empty; chmod +x tool; ln -s text link")
    patch = box.run("log", "--patch").stdout
    apply(box, patch, box.project, "--reverse")
    assert view(box.project) == before
    apply(box, patch, box.project, "--cached")


def test_each_turns_patch_applies_on_top_of_the_one_before(box):
    box.commit({"src/a": "1\n"})
    copy = copy_of_project(box)
    for text in ("2\n", "3\n"):
        box.prompt()
        box.tool_write("src/a", text)
    for card, text in zip(box.log(), ("2\n", "3\n")):
        apply(box, box.run("log", "--patch", "--turn", card["turn"], cwd=box.project / "src").stdout, copy)
        assert box.read(copy / "src/a") == text


def test_the_patch_of_one_change_does_not_hold_what_the_person_did_later(box):
    box.write("a", "1\n")
    box.tool_write("a", "2\n")
    box.write("a", "2\nmine\n")
    (card,) = box.log()
    assert box.run("log", card["id"], "--patch").out.endswith(card["diff"])


def test_it_holds_the_files_behind_a_summary_and_is_never_cut(box):
    copy = copy_of_project(box)
    box.prompt()
    box.tool_bash("for n in $(seq 600); do echo $n > f$n; done; seq 900 > long; seq -s, 900 > wide")
    apply(box, box.run("log", "--patch").stdout, copy)
    assert view(copy) == view(box.project)


def test_a_notebook_is_patched_as_the_file_that_it_is(box):
    box.write("n.ipynb", '{"cells": [{"source": "x = 1"}]}\n')
    copy = copy_of_project(box)
    box.tool_edit("n.ipynb", "1", "2")
    apply(box, box.run("log", "--patch").stdout, copy)
    assert view(copy) == view(box.project)


def test_it_names_on_stderr_what_it_leaves_out(box):
    box.commit({"private": "x\n"})
    copy = copy_of_project(box)
    box.prompt()
    box.tool_write("kept", "x\n")
    box.tool_write(".env", "DB=swordfish\n")
    box.tool_write(box.root / "outside", "x\n")
    box.tool_bash("truncate -s 6M large; chmod 600 private")
    done = box.run("log", "--patch")
    assert "swordfish" not in done.out + done.err
    reasons = {".env": "secret", "outside": "outside the work tree", "large": "too large", "private": "mode"}
    for line, (name, reason) in zip(done.err.splitlines(), reasons.items()):
        assert f"{name}: " in line
        assert reason in line
    assert len(done.err.splitlines()) == len(reasons)
    apply(box, done.stdout, copy)
    assert box.read(copy / "kept") == "x\n"


def test_it_says_when_it_leaves_out_ignored_files(box):
    box.commit({".gitignore": "*.log\n", "old.log": "x\n", "clean": "rm *.log; echo x > a"})
    box.prompt()
    box.tool_bash("sh < clean")
    done = box.run("log", "--patch")
    assert "old.log" in done.out + done.err


def test_it_names_a_file_whose_copies_are_gone(box):
    box.write("a", "1\n")
    box.tool_write("a", "2\n")
    shutil.rmtree(box.cache)
    done = box.run("log", "--patch")
    assert done.out == ""
    assert "Left out a: " in done.err


@pytest.mark.parametrize("other", ["--json", "--stat"])
def test_it_goes_with_no_other_format(box, other):
    assert "--patch" in box.run("log", "--patch", other, status=1).err
