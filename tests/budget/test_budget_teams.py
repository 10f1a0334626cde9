"""Budgets on branches that were large already, on files that are wiped, and with several people's briefs."""

import json
import os
import shutil

import pytest
from test_budget_hooks import brief, propose
from tools import unavailable

APPROVE = ["budget", "approve", "--files", 30, "--loc", 3000, "--why", "a rename"]


def start(box, **budget):
    box.commit({".claude/agentdoc.json": json.dumps({"budget": {"mode": "enforce", **budget}})})
    box.git("checkout", "-qb", "work")


def report(box, *arguments):
    return json.loads(box.run("budget", "--json", *arguments, status=None).out)


def test_a_denial_says_how_much_was_there_already_and_tells_the_person_once(box):
    start(box)
    box.commit({"big": "x\n" * 900})
    box.tool_edit("big", "x\n", "y\n")
    first, second = (propose(box) for _ in range(2))
    assert "1 file and 900 lines were there already" in first["permissionDecisionReason"]
    assert first["systemMessage"].startswith("agentdoc: the diff budget is red") and "systemMessage" not in second


def test_counting_the_session_spares_a_small_fix_and_still_stops_growth(box):
    start(box, count="session")
    box.commit({"big": "x\n" * 900})
    assert box.tool_write("small", "x\n").reply == {}
    box.tool_bash("seq 700 > added")
    assert propose(box, lines=200)["permissionDecision"] == "deny"
    box.tool_bash("rm added")
    assert "permissionDecision" not in propose(box, lines=200)
    assert [report(box, *flags)["tier"] for flags in ([], ["--staged"], ["--ci"])] == ["red"] * 3


def test_a_checkout_is_no_growth_of_the_sessions(box):
    start(box, count="session")
    box.commit({"big": "x\n" * 900})
    box.tool_bash("git checkout -q main")
    assert propose(box) == {}


@pytest.mark.parametrize("mode", ["warn", "enforce"])
def test_wiping_a_large_file(box, mode):
    start(box, mode=mode)
    box.write("data", "row\n" * 6000)
    first, second = (propose(box, "data") for _ in range(2))
    if mode == "enforce":
        assert first["permissionDecision"] == second["permissionDecision"] == "ask"
    else:
        assert "6,000 lines become 1" in first["systemMessage"] and second == {}


def test_two_approved_branches_merge_without_a_conflict(box):
    box.run("install", "--project")
    box.commit()
    for branch in ("fix/a", "fix-a"):
        box.git("checkout", "-qb", branch, "main")
        box.run(*APPROVE)
        box.commit({f"{branch}.txt": "x\n" * 900})
        box.git("checkout", "-q", "--detach")
        assert report(box, "--ci")["tier"] == "green"
    box.git("checkout", "-q", "main")
    box.git("merge", "-q", "fix/a", "fix-a")
    box.git("checkout", "-qb", "later")
    box.write("big", "x\n" * 900)
    assert report(box)["tier"] == "red"


def test_the_agent_cannot_write_any_brief_unasked(box):
    start(box)
    assert propose(box, ".claude/briefs/other.md")["permissionDecision"] == "ask"


def test_an_approval_does_not_revive_a_merged_briefs_task(box):
    box.commit({".claude/brief.md": brief("  files: 7\n  rationale: old")})
    box.git("checkout", "-qb", "work")
    assert ".claude/briefs/" in box.run(*APPROVE).err
    assert (report(box)["task"], report(box)["rationale"]) == (None, "a rename")


@pytest.mark.parametrize("name", [".git/config", ".GIT/config", "link.md", "main.py"])
def test_a_clone_cannot_point_the_brief_at_a_file_that_it_would_break(box, name):
    start(box, brief=name)
    (box.project / "link.md").symlink_to(".git/config")
    box.write("main.py", "print(1)\n")
    before = box.read(".git/config"), box.read("main.py")
    box.run(*APPROVE, status=None)
    assert (box.read(".git/config"), box.read("main.py")) == before


def test_in_a_partial_clone_a_hook_fetches_nothing(box):
    start(box)
    box.git("config", "uploadpack.allowFilter", "true")
    box.git("clone", "-q", "--filter=blob:none", f"file://{box.project}", box.root / "clone")
    box.project = box.root / "clone"
    box.write("untracked", "x\n" * 900)
    box.env["GIT_TRACE"] = str(box.root / "trace")
    assert propose(box)["permissionDecision"] == "deny"
    assert "fetch" not in box.read(box.root / "trace")


def test_core_ignore_stat_hides_nothing(box):
    box.git("init", "-q", "-b", "main")
    box.git("config", "core.ignoreStat", "true")
    box.commit({"a": "x\n"})
    box.fill({"a": "x\n" * 4, "new": "x\n" * 5})
    assert report(box)["changed"] == [{"path": "new", "loc": 5}, {"path": "a", "loc": 3}]


def test_under_reftable_each_branch_has_its_own_verdict(box):
    if git := shutil.which(os.environ.get("TEST_NEWER_GIT", "git")):
        box.env["PATH"] = f"{os.path.dirname(git)}:{box.env['PATH']}"
    if box.spawn(["git", "init", "-q", "-b", "main", "--ref-format=reftable"]).returncode:
        unavailable("this git has no reftable; TEST_NEWER_GIT names another")
    start(box)
    box.run("budget", "reject")
    assert report(box)["verdict"] == "rejected"
    box.git("checkout", "-qb", "other")
    assert report(box)["verdict"] is None
