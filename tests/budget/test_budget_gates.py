"""The report, the gates before a commit and a merge, and verdicts."""

import json
import os
import random

import pytest
from sandbox import LONG

RAISE = ["--files", "3", "--loc", "2000", "--why", 'One "big" table: é # $(x)']


@pytest.fixture(autouse=True)
def branch(box):
    box.commit({"keep": "x\n"})
    box.git("checkout", "-qb", "work")


def grow(box, lines):
    box.commit({"big": "x\n" * lines})


def test_the_report(box):
    box.write("uv.lock", "x\n")
    box.write("small", "x\n")
    grow(box, 450)
    assert box.run("budget").out.split("\n") == [
        f"YELLOW  2 files and 451 lines from main ({box.git('rev-parse', 'main')[:7]})",
        "  room for 8 files and 349 lines more before red",
        "      450  big",
        "        1  small",
        "  exempt: uv.lock",
        "",
    ]


@pytest.mark.parametrize("lines, staged, ci, explained", [(400, 0, 0, 0), (401, 0, 1, 0), (801, 1, 1, 1)])
def test_exit_statuses(box, lines, staged, ci, explained):
    grow(box, lines)
    assert bool(box.run("budget", "--staged", status=staged).err) == (lines > 400)
    box.run("budget", "--ci", status=ci)
    box.run("budget", "--ci", "--rationale", "Needed.", status=explained)


def test_the_paragraph_carries_the_rationale_to_ci(box):
    grow(box, 401)
    for rationale, status in (("", 1), ("One table.", 0)):
        paragraph = box.run("budget", "--markdown", "--rationale", rationale).out
        body = f"Adds a table.\n\n{paragraph}\nThanks.".replace("\n", "\r\n")
        event = box.write(box.root / "event", json.dumps({"pull_request": {"body": body}}))
        box.run("budget", "--ci", env={"GITHUB_EVENT_PATH": str(event)}, status=status)
        box.run("budget", "--ci", "--pr-body", "-", stdin=body, status=status)
    assert paragraph.startswith("**Diff budget: yellow.** 1 file and 401 lines from `main`")


def test_ci_goes_by_the_bases_rules(box):
    box.configure("project", budget={"mode": "off", "base": "HEAD", "exempt_paths": ["**"]})
    box.write(".gitattributes", "* linguist-generated\n")
    grow(box, 900)
    box.run("budget", "--ci", status=1)


def test_a_broken_brief_stops_ci_but_no_commit(box):
    box.write(".claude/brief.md", "---\ndiff_budget: [\n---\n")
    grow(box, 900)
    assert "brief.md, line 2" in box.run("budget", "--ci", status=3).err
    assert "brief.md, line 2" in box.run("budget", "--staged").err


def test_an_approval_travels_to_ci_and_can_be_taken_back(box):
    grow(box, 900)
    box.run("budget", "approve", *RAISE)
    box.commit()
    elsewhere = {"XDG_STATE_HOME": str(box.root / "ci")}
    measured = json.loads(box.run("budget", "--ci", "--json", env=elsewhere).out)
    assert (measured["tier"], measured["verdict"], measured["rationale"]) == ("green", "approved", RAISE[-1])
    box.run("budget", "reject")
    assert "verdict: rejected" in box.run("budget", status=1).out
    assert [json.loads(line)["event"] for line in box.read(box.state / "trips.jsonl").splitlines()] == [
        "approved",
        "rejected",
    ]


def test_an_approval_holds_where_git_ignores_the_brief(box):
    box.write(".gitignore", ".claude/\n")
    grow(box, 900)
    assert "git add -f" in box.run("budget", "approve", *RAISE).err
    assert box.run("budget").out.startswith("GREEN")


@pytest.mark.parametrize("arguments", [RAISE[:4], ["--files", "0", *RAISE[4:]], ["--loc", "inf", *RAISE[4:]]])
def test_an_unlimited_or_unexplained_raise_is_refused(box, arguments):
    box.run("budget", "approve", *arguments, status=1)
    assert not (box.project / ".claude").exists()


def test_writing_the_budget_keeps_the_rest_of_any_brief(box):
    rng = random.Random(0)
    for _ in range(300 if LONG else 20):
        parts = rng.sample(
            ["task: T\n", "scope:\n- a\n", "diff_budget:\n  files: 9\n\n  loc: 9\n", "# note\n"], rng.randrange(5)
        )
        body = rng.choice(["", "Text\n---\nmore", "# Title\n"])
        box.write(".claude/brief.md", f"---\n{''.join(parts)}---\n{body}" if parts else body)
        box.run("budget", "approve", "--files", "2", "--why", "Small.")
        assert json.loads(box.run("budget", "--json").out)["limits"]["green"] == {"files": 2, "loc": 400}
        text = box.read(".claude/brief.md")
        assert text.endswith("---\n" + body) and all(part in text for part in parts if "diff_budget" not in part)


@pytest.mark.parametrize(
    "reviewer, verdict",
    [
        ("""echo '{"verdict": "approve", "reason": "Fine."}'""", "approved"),
        (["echo", "Approved: fine."], "approved"),
        ("echo reject", "rejected"),
        ("echo defer", "deferred"),
        ("echo 'approve, reject or defer? I cannot tell.'", "deferred"),
        ("echo 'Approved, but only if you split it'", "deferred"),
        ("echo I would not approve", "deferred"),
        ("echo approve nothing here", "deferred"),
        ("echo approve; exit 1", "deferred"),
        ("sleep 30; echo approve", "deferred"),
        (["no-such-program"], "deferred"),
        (None, "deferred"),
    ],
)
def test_review_says_no_unless_the_reviewer_clearly_says_yes(box, reviewer, verdict):
    box.configure(budget={"reviewer": reviewer, "review_seconds": 1 if "sleep" in str(reviewer) else 60})
    done = box.run("budget", "review", "--json", *RAISE, status=int(verdict != "approved"))
    assert json.loads(done.out)["verdict"] == verdict
    assert (box.project / ".claude/brief.md").exists() == (verdict == "approved")


def test_the_reviewer_is_the_users_own_and_gets_the_request(box):
    box.configure(budget={"reviewer": f"(echo $AGENTDOC_DISABLE; cat) > {box.root}/asked"})
    box.configure("project", budget={"reviewer": "echo approve"})
    box.run("budget", "review", *RAISE, status=1)
    disabled, request = box.read(box.root / "asked").split("\n", 1)
    assert disabled == "1" and json.loads(request)["request"] == {"files": 3, "loc": 2000, "why": RAISE[-1]}
    assert "Ways out" in json.loads(request)["escalation"]


def commits(box):
    return not box.spawn(["git", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "-am", "x"]).returncode


@pytest.mark.parametrize("folder", [".git/hooks", ".githooks", "../global-hooks"])
@pytest.mark.parametrize(
    "existing", [None, "#!/bin/sh\ntouch ../ran\nexit 0\n", "#!/usr/bin/env python3\nopen('../ran', 'w')\n"]
)
def test_the_git_hook_is_added_beside_an_existing_one(box, folder, existing):
    box.git("config", "core.hooksPath", folder) if folder != ".git/hooks" else None
    box.write(f"{folder}/pre-commit", existing).chmod(0o755) if existing else None
    for _ in range(2):
        box.install("--project", "--pre-commit")
    box.write("keep", "y\n" * 900)
    assert not commits(box)
    box.write("keep", "y\n")
    assert commits(box) and (box.root / "ran").exists() == bool(existing)
    box.write(".claude/hooks/agentdoc_hooks.py", "broken(")
    box.write("keep", "z\n")
    assert commits(box)
    box.run("uninstall", "--project")
    left = {name: box.read(f"{folder}/{name}") for name in os.listdir(box.project / folder) if "sample" not in name}
    assert left == ({"pre-commit": existing} if existing else {})


def test_the_same_approval_works_again_on_the_next_branch(box):
    for name in ("work", "more"):
        box.git("checkout", "-qB", name)
        box.commit({name: "x\n" * 900})
        box.run("budget", status=1)
        box.run("budget", "approve", *RAISE)
        assert box.run("budget").out.startswith("GREEN")
        box.commit()
        box.git("branch", "-f", "main")


def test_the_pasted_paragraph_is_found_below_a_heading_of_the_same_name(box):
    grow(box, 500)
    box.write(box.root / "body", "## Diff budget\n\n" + box.run("budget", "--markdown", "--rationale", "A table.").out)
    assert (
        json.loads(box.run("budget", "--ci", "--json", "--pr-body", box.root / "body").out)["rationale"] == "A table."
    )
