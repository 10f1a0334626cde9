"""The figures of `budget`, checked against git itself."""

import json
import os
import random
import shutil
import sys

import pytest
from terminal import Terminal

NAMES = ["a.py", "b c.py", "-dash", 'q"uote', "é/ü.txt", "tab\tname", "new\nline", "src/[id].js", "src/*", ":(top)x"]


def report(box, *arguments, **options):
    return json.loads(box.run("budget", "--json", *arguments, status=None, **options).out)


def figures(box, *arguments, **options):
    measured = report(box, *arguments, **options)
    return measured["files"], measured["loc"]


def by_git(box, *arguments, cwd=None):
    rows = [row.split("\t") for row in box.git("diff", "--numstat", "-M", *arguments, cwd=cwd).splitlines()]
    return len(rows), sum(int(number) for row in rows for number in row[:2] if number != "-")


def after_adding_all(box, base):
    copy = shutil.copytree(box.project, box.root / f"copy-{next(box.numbers)}", symlinks=True)
    box.git("add", "-A", cwd=copy)
    return by_git(box, "--cached", base, cwd=copy)


def churn(box, rng):
    for name in rng.sample(sorted(box.tree()), 4):
        path, fate = box.project / name, rng.choice(["edit", "edit", "delete", "move", "binary", "touch", "mode"])
        if fate in ("edit", "move"):
            lines = [line for line in path.read_bytes().splitlines(True) if rng.random() < 0.9]
            path.write_bytes(b"".join(lines) + b"more\n" * rng.randrange(3))
        actions = {
            "delete": path.unlink,
            "move": lambda path=path: path.rename(f"{path}.moved"),
            "binary": lambda path=path: path.write_bytes(b"\0" + rng.randbytes(9)),
            "touch": lambda path=path: os.utime(path, (1, 1)),
            "mode": lambda path=path: path.chmod(0o755),
        }
        actions.get(fate, str)()
    box.write(f"{rng.choice(NAMES)}.{rng.randrange(999)}", rng.choice(["", "no newline", "a\r\nb\r\n", "x\n" * 30]))


@pytest.mark.parametrize("seed", range(8))
def test_generated_histories(box, seed):
    rng = random.Random(seed)
    box.commit({name: "".join(f"{name!r} {n}\n" for n in range(30)) for name in NAMES})
    fork = box.git("rev-parse", "HEAD").strip()
    box.commit({"moved-on": "main\n" * 50})
    box.git("checkout", "-qb", "work", fork)
    churn(box, rng)
    box.commit()
    churn(box, rng)
    box.git("add", "-A")
    churn(box, rng)
    before = {path: path.stat().st_mtime_ns for path in (box.project / ".git").rglob("*")}
    assert figures(box) == after_adding_all(box, fork)
    assert figures(box, "--staged") == by_git(box, "--cached", fork)
    assert figures(box, "--ci") == by_git(box, fork, "HEAD")
    path = box.project / rng.choice([*sorted(box.tree()), "-brand/new"])
    content = "new\n" * 1000  # Enough to be denied, and a denial gives the figures.
    box.configure(budget={"mode": "enforce"})
    denial = box.begin("Write", {"file_path": str(path), "content": content}).reply["permissionDecisionReason"]
    assert {path: path.stat().st_mtime_ns for path in (box.project / ".git").rglob("*")} == before
    box.write(path, content)
    files, loc = after_adding_all(box, fork)
    assert f"{files} files and {loc:,} lines" in denial


@pytest.mark.parametrize("host", ["claude", "codex", "gemini", "copilot"])
def test_vendoring_this_program_counts_for_nothing(box, host):
    box.commit({"a": "x\n"})
    box.run("install", "--project", "--host", host)
    assert report(box)["files"] == 0


def test_what_is_exempt_is_listed_and_not_counted(box):
    box.commit({".gitattributes": "gen/* linguist-generated\n", ".gitignore": "ignored\n"})
    box.git("checkout", "-qb", "work")
    box.configure("project", budget={"exempt_paths": ["vendor/"]})
    exempt = ["CHANGELOG.md", "PLAN.md", "a/b.snap", "a/uv.lock", "docs/a.md", "gen/x.py", "vendor/a/b"]
    box.commit(dict.fromkeys([*exempt, "ignored", "src/docs/a.md"], "x\n"))
    measured = report(box)
    assert (measured["files"], measured["exempt"]) == (1, [".claude/agentdoc.json", *exempt])


def test_the_base(box):
    box.git("init", "-qb", "trunk")
    box.write("a", "x\n")
    assert (report(box)["base"], figures(box)) == ("the empty tree", (1, 1))
    box.commit()
    assert report(box)["base"] == "HEAD" and "no base" in box.run("budget", "--ci", status=3).err
    for branch in ("master", "main"):
        box.git("branch", branch)
        assert report(box)["base"] == branch
    box.git("update-ref", "refs/remotes/origin/HEAD", "HEAD")
    assert report(box)["base"] == "origin/HEAD"
    assert report(box, env={"GITHUB_BASE_REF": "trunk"})["base"] == "trunk"
    box.configure("project", budget={"base": "master"})
    assert (report(box)["base"], report(box, "--base", "main")["base"]) == ("master", "main")
    assert "not a commit" in box.run("budget", "--base=--output=x", status=3).err


def test_a_shallow_clone_cannot_pass_the_gate(box):
    box.commit({"a": "x\n"})
    box.git("checkout", "-qb", "work")
    box.commit({"b": "x\n"})
    box.git("clone", "-q", "--depth=1", "--no-single-branch", f"file://{box.project}", box.root / "shallow")
    done = box.run("budget", "--ci", cwd=box.root / "shallow", env={"GITHUB_BASE_REF": "main"}, status=3)
    assert "fetch-depth" in done.err


def test_a_worktree_a_detached_head_and_a_submodule(box):
    box.commit({"a": "x\n"})
    box.git("clone", "-q", box.project, box.root / "library")
    box.git("submodule", "add", "-q", box.root / "library", "library")
    box.commit()
    box.write("library/a", "dirty\n")
    box.git("worktree", "add", "-q", "--detach", box.root / "tree")
    box.write(box.root / "tree/sub/b", "1\n2\n")
    assert (figures(box), figures(box, cwd=box.root / "tree/sub")) == ((0, 0), (1, 2))


def test_a_merge_in_progress_does_not_count_the_bases_work(box):
    box.commit({"a": "base\n"})
    box.git("branch", "work")
    box.commit({"a": "theirs\n", "big": "x\n" * 999})
    box.git("checkout", "-q", "work")
    box.commit({"a": "ours\n"})
    box.spawn(["git", "-c", "user.name=a", "-c", "user.email=a@b", "merge", "main"])
    assert figures(box) == (1, 4)


def test_no_configured_program_is_run(box):
    box.commit({"a": "x\n", ".gitattributes": "* diff=spy\n"})
    spy = box.write(".git/hooks/post-index-change", f"#!/bin/sh\ntouch {box.root}/ran\n")
    spy.chmod(0o755)
    for key in ("diff.external", "diff.spy.textconv", "diff.spy.command", "core.fsmonitor"):
        box.git("config", key, spy)
    box.write("a", "y\n")
    box.write("b", "y\n")
    assert figures(box) == (2, 3) and not (box.root / "ran").exists()


def test_outside_git_the_sessions_changes_count(box):
    box.write("a", "1\n2\n")
    box.tool_edit("a", "1", "one")
    box.tool_edit("a", "one", "uno")
    box.tool_bash("echo x > b")
    assert figures(box) == (2, 3)
    box.write("big", "x\n" * 500)
    box.tool_bash("mv big moved")
    assert figures(box) == (3, 3)


@pytest.mark.skipif(sys.platform != "linux", reason="it looks in /proc")
@pytest.mark.parametrize("env", [{}, {"PATH": "/nowhere"}], ids=["no base", "no git"])
def test_a_measurement_that_fails_leaves_no_pipe_or_child_in_watch(rough_box, env):
    box = rough_box
    box.commit({".claude/agentdoc.json": '{"budget": {"base": "gone"}}'})
    with Terminal(box, box.argv("watch"), env=env) as terminal:
        terminal.wait_for("budget unknown")
        for number in range(5):  # Each new card has the budget measured again.
            box.tool_write(f"f{number}", "x\n")
            terminal.wait_to_show(f"{number + 1}/{number + 1}")
        terminal.wait_for(lambda: not terminal.pipes() and not terminal.children())
