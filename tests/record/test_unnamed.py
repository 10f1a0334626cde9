"""What no command names comes back too: `.git`, large files, and a work tree that the client has swept away."""

import os
import time

import pytest
from limits import MB
from worker import served_by_worker

SMALL_LIMITS = "hooks.MAX_COPY_BYTES = 7 * 2**20\n"


@pytest.fixture(autouse=True)
def project(box):
    box.prelude = SMALL_LIMITS
    box.commit({"a": "a\n", ".gitignore": "*.mov\n.claude/worktrees/\nvendor/\n"})
    box.shell("git branch side; echo idea >> a; git stash -q")
    box.shell("git init -q vendor/lib; git -C vendor/lib commit -q --allow-empty -m inner")


def histories(box):
    box.git("fsck", "--full")
    return box.git_state(), box.git("log", "--all"), box.git("-C", "vendor/lib", "log")


@pytest.mark.parametrize(
    "script",
    [
        "rm -rf .git",
        "rm -rf .git/objects",
        "rm -rf .git/objects/??",
        "rm -rf .git; git init -q; git add a; git commit -qm again",
        "rm -rf vendor/lib/.git",
    ],
)
def test_a_repository_that_a_program_wrecks_comes_back(box, script):
    before = histories(box)
    box.prompt()
    box.tool_bash("echo b > b; git add b; git commit -qm b")
    box.tool_script(script)
    box.send("Stop")
    box.restore()
    assert histories(box) == before


@pytest.mark.parametrize("script", ["rm -f .git/objects/??/*", "rm -rf .git/objects/??", "mv .git/objects ../away"])
@pytest.mark.parametrize("earlier", ["echo b > b", "echo b > b; git add b; git commit -qm b"])
def test_a_worker_hears_that_objects_have_gone(box, earlier, script):
    before = histories(box)
    with served_by_worker(box):
        box.prompt()
        box.tool_script(earlier)
        box.tool_script("echo c > c")
        box.tool_script(script)
        box.send("Stop")
    box.restore()
    assert histories(box) == before


def test_rewritten_history_comes_back(box):
    before = histories(box)
    box.prompt()
    rewrite = "git commit -q --amend -m scrubbed; git branch -D side; git stash drop"
    prune = "git reflog expire --expire=now --all; git gc -q --prune=now"
    box.tool_script(f"{rewrite}; {prune}", command="git filter-repo --path a --invert-paths --force")
    box.restore()
    assert histories(box) == before


def test_what_git_has_merely_packed_or_pruned_is_let_go(box):
    blob = box.git("hash-object", "-w", "--stdin", stdin="made-up secret\n").strip()
    packed = box.project.joinpath(".git/objects", blob[:2], blob[2:]).read_bytes()
    box.prompt()
    box.tool_script("git repack -qad; git prune")
    box.tool_script("echo b > b")
    box.send("Stop")
    assert packed not in box.stored()
    assert box.names(card["path"] for card in box.log()) == ["b"]
    box.send("SessionEnd")
    assert all(path.stat().st_nlink == 1 for path in box.project.rglob("*") if path.is_file())


def test_a_token_in_gits_settings_is_sealed(box):
    box.git("remote", "add", "origin", "https://user:ghp_madeUpMadeUpMadeUpMadeUpMadeUp123456@example.com/x.git")
    box.prompt()
    box.tool_script("rm -rf .git")
    assert b"ghp_madeUp" not in box.stored()
    box.restore()
    assert "ghp_madeUp" in box.git("remote", "-v")


@pytest.mark.parametrize("script", ["rm trip.mov", "echo new > x; mv x trip.mov"])
def test_a_worker_brings_back_a_large_file_that_a_program_takes(box, script):
    video = box.write("trip.mov", data := os.urandom(8 * MB))
    with served_by_worker(box):
        box.prompt()
        box.tool_bash("echo b > b")
        assert video.stat().st_nlink == 1
        box.tool_script(script)
        box.send("Stop")
    box.restore()
    assert video.read_bytes() == data


def test_a_very_large_one_is_copied_in_the_background(box):
    video = box.write("trip.mov", data := os.urandom(8 * MB))
    with served_by_worker(box, "hooks.MAX_QUICK_RESCUE_BYTES = 0"):
        box.prompt()
        box.tool_script("rm trip.mov")
    box.restore()
    assert video.read_bytes() == data


def test_without_a_worker_a_packages_script_is_read(box):
    video = box.write("out/trip.mov", data := os.urandom(8 * MB))
    box.write("package.json", '{"scripts": {"clean": "rm -rf out"}}')
    box.prompt()
    box.tool_script("rm -rf out", command="npm run clean")
    box.restore()
    assert video.read_bytes() == data


def a_moment():
    time.sleep(0.05)
    moment = f"{time.time():.3f}"
    time.sleep(0.05)
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(float(moment))) + moment[-4:]


@pytest.mark.parametrize("option, sweep", [("--detach", ""), ("-b helper", "git branch -D helper")])
def test_a_work_tree_that_the_client_has_swept_away_comes_back(box, option, sweep):
    tree = box.project / ".claude/worktrees/x"
    box.env["CLAUDE_PROJECT_DIR"] = str(box.project)
    box.shell(f"git worktree add -q {option} {tree}")
    box.prompt()
    box.tool_script(f"cd {tree}; echo one > done; git add done; git commit -qm done", cwd=str(tree))
    box.tool_write(tree / "draft", "draft\n", cwd=str(tree))
    box.send("Stop")
    state = "git status --branch --short; git log --oneline"
    before = box.picture(tree), box.shell(state, cwd=tree)
    moment = a_moment()
    box.shell(f"git worktree remove --force {tree}; {sweep}")
    assert str(tree / "draft") in [card["path"] for card in box.log("--deleted")]
    box.restore("--at", moment)
    assert (box.picture(tree), box.shell(state, cwd=tree)) == before


def test_a_file_that_the_agent_wrote_elsewhere_comes_back(box):
    plan = box.home / "notes/plan.md"
    box.prompt()
    box.tool_write(plan, "plan\n")
    moment = a_moment()
    box.shell(f"rm -r {plan.parent}")
    assert [card["path"] for card in box.log("--deleted")] == [str(plan)]
    box.restore("--at", moment)
    assert plan.read_text() == "plan\n"


def test_gits_own_files_are_not_counted_as_the_persons(box):
    box.prompt()
    box.tool_script("rm -rf .git a")
    assert box.turns()[0]["files"] == 1 and "(the project)" in box.run("log", "--stat").out
    assert "Restored 1 file." in box.run("restore", "--yes").out
