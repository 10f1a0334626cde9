"""The `apply` command."""

import json
import os
import random
import subprocess

import pytest


def change(name, old="a", new="b"):
    return f"--- a/{name}\n+++ b/{name}\n@@ -1 +1 @@\n-{old}\n+{new}\n"


def apply(box, diff, *arguments, status=0, **options):
    return json.loads(box.run("apply", "--json", *arguments, stdin=diff, status=status, **options).out)


def test_a_named_file_keeps_its_mode_link_mark_endings_and_odd_bytes(box):
    real = box.write("real.txt", b"\xef\xbb\xbfa\r\ncaf\xe9\r\n")
    real.chmod(0o751)
    (box.project / "link").symlink_to("real.txt")
    box.write("fix.patch", change("whatever").encode("utf-16"))
    assert box.run("apply", "link", "--diff", "fix.patch").out == "modified real.txt +1 -1\n"
    assert real.read_bytes() == b"\xef\xbb\xbfb\r\ncaf\xe9\r\n" and real.stat().st_mode & 0o777 == 0o751
    assert (box.project / "link").is_symlink()


@pytest.mark.parametrize("seed", range(6))
def test_what_git_diff_writes_is_reproduced(box, seed):
    rng = random.Random(seed)
    names = ["plain", "a/b.txt", "with space", 'qu"ote', "é/ü", "-dash", "tab\there"]
    box.commit({name: "".join(f"{name} {n}\n" for n in range(20)) for name in names})
    before = box.tree()
    for name in names:
        path, fate = box.project / name, rng.choice(["edit", "delete", "rename", "both", "mode", "empty"])
        if fate in ("edit", "both"):
            path.write_text(path.read_text(encoding="utf-8").replace(" 7\n", " seven\n").rstrip(), encoding="utf-8")
        if fate in ("rename", "both"):
            os.renames(path, box.project / "new dir" / name)
        path.unlink() if fate == "delete" else path.chmod(0o755) if fate == "mode" else None
        box.write(f"{name}.new", "" if fate == "empty" else "new\n")
    after = box.tree()
    box.commit()
    diff = box.git("diff", "-M", "HEAD~")
    box.git("checkout", "-q", "HEAD~")
    assert box.tree() == before and apply(box, diff)["success"] and box.tree() == after


def test_an_envelope_and_blocks_name_their_files(box):
    box.write("old.py", "a\n")
    box.write("gone.py", "x\n")
    actions = "*** Update File: old.py\n*** Move to: src/new.py\n@@\n-a\n+b\n*** Delete File: gone.py\n"
    apply(box, f"*** Begin Patch\n{actions}*** Add File: c.py\n+c\n*** End Patch\n")
    blocks = "c.py\n```\n<<<<<<< SEARCH\nc\n=======\nC\n>>>>>>> REPLACE\n```\n"
    apply(box, blocks + "d.py\n<<<<<<< SEARCH\n=======\nd\n>>>>>>> REPLACE\n")
    assert {name: data for name, (data, _) in box.tree().items()} == {
        "src/new.py": b"b\n",
        "c.py": b"C\n",
        "d.py": b"d\n",
    }


def test_one_refusal_changes_no_file(box):
    box.write("one", "a\n")
    box.write("two", "other\n")
    before, outcome = box.tree(), apply(box, change("one") + change("two"), status=1)
    assert (outcome["code"], outcome["details"]["file"], box.tree()) == ("not-found", "two", before)


FAIL_SECOND = """
real, calls = os.replace, []
def replace(source, target):
    calls.append(target)
    if len(calls) == 3:
        raise OSError(28, "No space left on device", target)
    real(source, target)
os.replace = replace
"""


def test_a_write_that_fails_halfway_is_rolled_back(box):
    box.write("one", "a\n").chmod(0o700)
    box.write("two", "a\n")
    before, create = box.tree(), "--- /dev/null\n+++ b/new/deep/file\n@@ -0,0 +1 @@\n+x\n"
    outcome = apply(box, change("one") + create + change("two"), status=3, prelude=FAIL_SECOND)
    assert "No space" in outcome["error"] and box.tree() == before and sorted(os.listdir(box.project)) == ["one", "two"]


# Saves the file just as the first temporary file appears beside it.
MEDDLE = """
def audit(event, arguments):
    creates = event == "open" and isinstance(arguments[0], str) and arguments[2] & os.O_EXCL
    if creates and os.path.dirname(os.path.abspath(arguments[0])) == os.getcwd():
        with open("one", "w") as file:
            file.write("mine")
sys.addaudithook(audit)
"""


def test_a_file_that_changed_meanwhile_is_left_alone(box):
    box.write("one", "a\n")
    assert apply(box, change("one"), status=1, prelude=MEDDLE)["code"] == "changed"
    assert box.read("one") == "mine" and os.listdir(box.project) == ["one"]


@pytest.mark.parametrize("name", ["../outside", "{root}/outside", "link/outside", "file-link", ".git/outside"])
def test_a_path_in_the_patch_may_not_leave(box, name):
    targets = [box.write(box.root / "outside", "a\n"), box.write(".git/outside", "a\n")]
    (box.project / "link").symlink_to(box.root)
    (box.project / "file-link").symlink_to(targets[0])
    name = name.format(root=box.root)
    assert apply(box, f"--- {name}\n+++ {name}\n@@\n-a\n+b\n", status=1)["code"] == "outside"
    assert [path.read_text() for path in targets] == ["a\n"] * 2


def test_a_dry_run_shows_the_real_diff(box):
    box.write("f", "if x:\n\ta\n")
    shown = box.run("apply", "f", "--dry-run", stdin="@@\n if x:\n-    a\n+    b\n").out
    assert shown == "--- a/f\n+++ b/f\n@@ -1,2 +1,2 @@\n if x:\n-\ta\n+\tb\n" and box.read("f") == "if x:\n\ta\n"


def test_the_engines_options_are_passed_on(box):
    box.write("f", "a \nx\na \n")
    diff = "@@\n-a\n+b\n"
    for arguments, code in [
        ("", "ambiguous"),
        ("--start-line 2 --threshold 1", "low-confidence"),
        ("--strategy unified", "malformed"),
        ("--strategy best", "bad-argument"),
    ]:
        assert apply(box, diff, "f", *arguments.split(), status=1)["code"] == code
    assert apply(box, diff, "f", "--end-line", "2")["files"][0]["hunks"][0]["line"] == 1
    assert "<<<<<<< SEARCH" in box.run("apply", "--describe", "multi-search-replace").out


def test_a_secret_is_never_quoted(box):
    box.write(".env", "A=1\nPASSWORD=hunter2\n")
    refusal = apply(box, "@@\n A=1\n-PASSWORD=hunter3\n+B=2\n", ".env", status=1)
    assert refusal["code"] == "removed-line-differs" and "hunter" not in str(refusal) and "'2'" not in str(refusal)
    assert "hunter" not in box.run("apply", ".env", "--dry-run", stdin="@@\n-A=1\n+A=2\n").out


def test_a_key_makes_a_retry_harmless(box):
    box.write("f", "a\n")
    first = apply(box, change("f"), "--key", "k")
    box.write("f", "a\n")
    assert apply(box, change("f"), "--key", "k") == {**first, "replayed": True} and box.read("f") == "a\n"
    assert apply(box, change("f", new="c"), "--key", "k", status=1)["code"] == "key-reused"


# Dies just before the file is replaced, or just after.
KILL = """
real = os.replace
def replace(source, target):
    is_ours = os.path.basename(target) == "f"
    if not is_ours or {after}:
        real(source, target)
    if is_ours:
        os._exit(9)
os.replace = replace
"""


@pytest.mark.parametrize("after", [False, True])
def test_a_keyed_retry_after_a_kill_takes_effect_once(box, after):
    box.write("f", "a\n")
    prelude = KILL.format(after=after)
    box.run("apply", "--key", "k", stdin=change("f"), status=9, prelude=prelude)
    assert apply(box, change("f"), "--key", "k")["success"] and box.read("f") == "b\n"


def test_the_timeout_bounds_even_the_wait_for_input(box):
    argv, pipes = box.argv("apply", "--json", "--timeout", "0.1"), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(argv, env=box.env, cwd=box.project, **pipes) as process:
        assert json.loads(process.stdout.readline())["code"] == "timeout" and process.wait() == 3


@pytest.mark.parametrize(
    "content, status, message",
    [(None, 1, "There is no file f"), ("a\n".encode("utf-16"), 1, "UTF-16"), ("dir", 3, "readable")],
)
def test_a_file_that_cannot_be_patched(box, content, status, message):
    (box.project / "f").mkdir() if content == "dir" else content and box.write("f", content)
    assert message in box.run("apply", stdin=change("f"), status=status).err


@pytest.mark.parametrize(
    "arguments, patch",
    [
        (["a.py"], "*** Begin Patch\n*** Delete File: b.py\n*** End Patch\n"),
        (["a.py"], "*** Begin Patch\n*** Update File: a.py\n*** Move to: c.py\n-x\n+y\n*** End Patch\n"),
        ([], "a.py\n{0}x\n=======\n1\n{1}Now in `b.py`:\n{0}y\n=======\n2\n{1}"),
    ],
)
def test_it_never_acts_on_another_file_than_the_patch_means(box, arguments, patch):
    box.write("a.py", "x\ny\n")
    box.write("b.py", "y\n")
    before = box.tree()
    apply(box, patch.format("<<<<<<< SEARCH\n", ">>>>>>> REPLACE\n"), *arguments, status=1)
    assert box.tree() == before


@pytest.mark.parametrize("extra", [0, 1])
@pytest.mark.parametrize("large", ["file", "patch"])
def test_the_size_limit_from_both_sides(box, large, extra):
    sizes = {"file": 0, "patch": 0, large: 32 * 2**20 + extra}
    box.write("f", "a\n".ljust(sizes["file"], "x"))
    outcome = apply(box, (change("f") + "\nThat is all").ljust(sizes["patch"], "."), status=None)
    assert outcome.get("code") == ("too-large" if extra else None) and box.read("f")[0] == "ba"[extra]


def test_a_copy_is_made_from_the_file_as_it_was(box):
    box.write("a", "a\nx\n")
    apply(box, change("a") + "diff --git a/a b/z\ncopy from a\ncopy to z\n--- a/a\n+++ b/z\n@@ -2 +2 @@\n-x\n+y\n")
    assert (box.read("a"), box.read("z")) == ("b\nx\n", "a\ny\n")


@pytest.mark.parametrize(
    "diff",
    [
        "--- a/typo\n+++ b/typo\n@@ -40,0 +41 @@\n+x\n",
        "*** Begin Patch\n*** Update File: typo\n@@ def f():\n+x\n*** End Patch\n",
    ],
)
def test_an_insertion_into_a_file_that_is_missing_creates_none(box, diff):
    assert apply(box, diff, status=1)["code"] == "no-file" and box.tree() == {}


def test_of_two_names_that_are_both_missing_the_new_one_is_created(box):
    assert apply(box, "--- old/n\n+++ new/n\n@@ -0,0 +1 @@\n+x\n")["files"][0]["path"] == "new/n"


@pytest.mark.parametrize("name", ["app/[id]/page.tsx", "app/(shop)/$x.tsx", "my file.py", "LICENSE"])
def test_a_block_under_an_unusual_name(box, name):
    block = "\n<<<<<<< SEARCH\na\n=======\nb\n>>>>>>> REPLACE\n"
    box.write(name, "a\n")
    apply(box, name + block)
    assert box.read(name) == "b\n"


def test_a_block_under_a_missing_path_does_not_land_in_the_file_before(box):
    box.write("a.py", "a\nb\n")
    blocks = [
        f"{name}\n<<<<<<< SEARCH\n{old}\n=======\nc\n>>>>>>> REPLACE\n"
        for name, old in (("a.py", "a"), ("(x)/p.py", "b"))
    ]
    assert apply(box, "".join(blocks), status=1)["code"] == "no-file"
