"""Tiers, briefs and walls, as the agent meets them."""

import json

import pytest


def brief(text):
    return f"---\ntask: Rename the flag\nscope: [src]\ndiff_budget:\n{text}\n---\nNotes.\n"


def propose(box, name="new", lines=1):
    return box.begin("Write", {"file_path": str(box.project / name), "content": "x\n" * lines}).reply


def fill(box, count):
    for number in range(count):
        box.write(f"src/{number}", "x\n")


@pytest.fixture
def enforced(box):
    box.commit({".claude/agentdoc.json": '{"budget": {"mode": "enforce"}}', ".gitignore": "build/\n"})
    box.git("checkout", "-qb", "work")


@pytest.mark.parametrize(
    "files, loc, tier",
    [(5, 400, "green"), (6, 1, "yellow"), (1, 401, "yellow"), (10, 800, "yellow"), (11, 1, "red"), (1, 801, "red")],
)
def test_the_default_tiers(box, files, loc, tier):
    box.commit()
    for number in range(files):
        box.write(f"f{number}", "" if number else "x\n" * loc)
    report = json.loads(box.run("budget", "--json", status=None).out)
    assert (report["files"], report["loc"], report["tier"]) == (files, loc, tier)


@pytest.mark.parametrize(
    "given, green, yellow",
    [
        ({"yellow": 20, "red": 15}, 5, 14),
        ({"yellow": 7, "red": 15}, 5, 7),
        ({"red": 30}, 5, 29),
        ({"defaults": 15}, 15, 15),
        ({"red": 3}, 2, 2),
    ],
)
def test_where_limits_disagree_the_stricter_holds(box, given, green, yellow):
    box.configure("project", budget={tier: {"files": value} for tier, value in given.items()})
    limits = json.loads(box.run("budget", "--json").out)["limits"]
    assert (limits["green"]["files"], limits["yellow"]["files"]) == (green, yellow)


@pytest.mark.parametrize("in_git", [True, False])
def test_without_settings_each_tier_is_told_once_and_nothing_is_denied(box, in_git):
    box.commit() if in_git else None
    replies = [box.tool_write(f"f{number}", "x\n" * 20).reply for number in range(12)]
    assert [number for number, reply in enumerate(replies, 1) if reply] == [6, 11]
    assert "yellow" in replies[5]["additionalContext"] and "red" in replies[10]["systemMessage"]
    assert "permissionDecision" not in replies[10]


def test_once_is_per_branch_not_per_session(box, enforced):
    assert "due before it is merged" in propose(box, lines=401)["additionalContext"]
    box.session = "another"
    assert propose(box, lines=401) == {}
    box.git("checkout", "-qb", "other")
    assert propose(box, lines=401)


@pytest.mark.parametrize(
    "name, text",
    [
        (".ravenclaude/diff-budget.yaml", "red:\n  loc: 3\n"),
        (".claude/agentdoc.json", '{"budget": {"red": {"loc": 3}}}'),
    ],
)
def test_a_projects_budget_is_enforced_by_default(box, name, text):
    box.commit({name: text})
    assert propose(box, lines=2) == {} and propose(box, lines=3)["permissionDecision"] == "deny"
    log = box.project / ".ravenclaude/runs/diff-budget" if "raven" in name else box.state
    assert json.loads(box.read(log / "trips.jsonl"))["event"] == "denied"


def test_the_log_never_follows_a_symlink_out(box):
    box.commit({".ravenclaude/diff-budget.yaml": ""})
    (box.project / ".ravenclaude/runs").symlink_to(box.home)
    assert propose(box, lines=900) and (box.state / "trips.jsonl").exists() and not (box.home / "diff-budget").exists()


def test_each_file_tool_is_measured_before_it_lands(box, enforced):
    cells = {"cells": [{"cell_type": "code", "id": "c", "source": "x"}]}
    box.commit({"a": "one\r\ntwo\r\n" * 250, "n.ipynb": json.dumps(cells, indent=1)})
    box.git("branch", "-f", "main")
    path, swap = str(box.project / "a"), {"old_string": "one\ntwo", "new_string": "1\n2", "replace_all": True}
    assert box.begin("Edit", {"file_path": path, **swap, "replace_all": False}).reply == {}
    assert "1,000 lines" in box.begin("Edit", {"file_path": path, **swap}).reply["permissionDecisionReason"]
    assert (
        "1,000 lines" in box.begin("MultiEdit", {"file_path": path, "edits": [swap]}).reply["permissionDecisionReason"]
    )
    fill(box, 10)
    cell = {"notebook_path": str(box.project / "n.ipynb"), "cell_id": "c", "new_source": "y"}
    assert "11 files" in box.begin("NotebookEdit", cell).reply["permissionDecisionReason"]


def test_in_the_red_whatever_adds_nothing_is_allowed(box, enforced):
    box.write("big", "x\n" * 900)
    for name, lines in [("big", 899), ("big", 900), ("docs/a.md", 999), ("build/out", 999), ("../elsewhere", 999)]:
        assert propose(box, name, lines) == {}, name
    assert propose(box, "big", 901)["permissionDecision"] == "deny"


def test_the_escalation(box, enforced):
    box.write(".claude/brief.md", brief("  files: 3"))
    box.write("app/utils/big.py", "x\n" * 900)
    for _ in range(3):
        box.tool_bash("echo broken; exit 1")
    lines = propose(box, "src/a")["permissionDecisionReason"].split("\n")
    starts = [
        "agentdoc",
        "First: Bash",
        "The change comes to 2 files and 901 lines from main",
        "Largest: app/utils/big.py (900)",
    ]
    starts += [
        "Task: Rename the flag",
        "Outside the task's scope: app/utils/big.py",
        "Sign: app/utils/",
        "Sign: few",
        "Ways out",
    ]
    assert [line[: len(start)] for line, start in zip(lines, starts)] == starts
    assert all(way in lines[-1] for way in ("shrink", "split", "budget approve --files 3 --loc 1127"))
    assert "budget review" not in lines[-1]
    box.configure(budget={"reviewer": "true"})
    assert "budget review --files 3 --loc 1127" in propose(box, "src/a")["permissionDecisionReason"]


def test_growth_through_bash_is_reported_afterwards(box, enforced):
    call = box.tool_bash("seq 900 > big")
    assert call.reply == {} and "red, so edits" in call.result["additionalContext"]
    assert box.tool_bash("seq 999 > big").result == {}


@pytest.mark.parametrize(
    "text, reason",
    [
        ("  files: 20\n  rationale: Cross-cutting.", None),
        ("  Files: '20'\r\n  rationale: >\r\n    Cross-cutting.", None),
        ("  files: 20", "line 4: a raise needs a rationale"),
        ("  files: 20\n  rationale: ' '", "a raise needs a rationale"),
        *(
            (f"  files: {n}\n  rationale: x", "line 5: diff_budget.files must be")
            for n in ("unlimited", ".inf", -1, 0, 1.5)
        ),
        ("  unlimited", "not unlimited"),
    ],
)
def test_a_brief_raises_the_limit_only_by_a_number_and_with_a_reason(box, enforced, text, reason):
    box.write(".claude/brief.md", brief(text))
    fill(box, 15)
    reply = propose(box)
    assert reason in reply["permissionDecisionReason"] and reason in reply["systemMessage"] if reason else reply == {}


def test_a_merged_brief_raises_no_later_branch_unless_it_is_named(box, enforced):
    box.commit({".claude/brief.md": brief("  loc: 2000\n  rationale: Large.")})
    box.git("branch", "-f", "main")
    assert propose(box, lines=900)["permissionDecision"] == "deny"
    box.env["AGENTDOC_BRIEF"] = ".claude/brief.md"
    assert propose(box, lines=900) == {}


@pytest.mark.parametrize("name", [".claude/brief.md", ".ravenclaude/diff-budget.yaml"])
def test_a_broken_file_is_named_once_and_then_nothing_is_enforced(box, enforced, name):
    box.write(name, "---\ndiff_budget:\n  files: [\n---\n")
    reply = propose(box, lines=900)
    assert "permissionDecision" not in reply and "red" in reply["additionalContext"]
    assert reply["systemMessage"].count(f"{name}, line 3") == 1 and propose(box, lines=901) == {}


def test_the_agent_cannot_quietly_raise_its_limit(box, enforced):
    for name in (
        ".claude/brief.md",
        ".claude/agentdoc.json",
        ".ravenclaude/diff-budget.yaml",
        box.claude / "agentdoc.json",
    ):
        assert propose(box, name)["permissionDecision"] == "ask"
    asked = [
        "echo '* linguist-generated' > .gitattributes",
        "echo x > .claude/brief.md",
        "rm -r .claude",
        "python3 x/agentdoc_hooks.py budget --files 9 'approve'",
    ]
    free = [
        "agentdoc-hooks budget review --why 'please approve'",
        "cat .claude/brief.md",
        "git commit -m 'budget approve'",
    ]
    decisions = [box.begin("Bash", {"command": command}).reply.get("permissionDecision") for command in asked + free]
    assert decisions == ["ask"] * 4 + [None] * 3


def test_apply_obeys_enforce(box, enforced):
    def create(name, lines):
        return f"*** Begin Patch\n*** Add File: {name}\n" + "+x\n" * lines + "*** End Patch\n"

    assert "Ways out" in box.run("apply", stdin=create("big", 801), status=1).err
    assert "sets the diff budget" in box.run("apply", stdin=create(".claude/brief.md", 1), status=1).err
    box.run("apply", stdin=create("big", 800))
    box.run("apply", stdin="*** Begin Patch\n*** Update File: big\n*** Move to: moved\n*** End Patch\n")


def test_without_git_or_with_a_damaged_repository_the_edit_goes_on(rough_box):
    box = rough_box
    box.commit({".ravenclaude/diff-budget.yaml": ""})
    arguments = {"file_path": str(box.project / "a"), "content": "x\n" * 900}
    assert box.send("PreToolUse", "Write", tool_input=arguments, env={"PATH": "/nowhere"}) == {}
    box.write(".git/index", "damaged")
    assert propose(box, lines=900) == {} and box.errors().count("check_edit") == 2


def test_a_wall_is_three_like_failures_running_in_one_agent(box):
    def notes(error, **agent):
        call = box.begin("Bash", {"command": "ls"}, **agent)
        replies = [call.fail(error).result, call.batch(error)] if error else [call.end().result, call.batch()]
        return sum("Stop retrying" in reply.get("additionalContext", "") for reply in replies)

    one, other = "Exit code 1\nfailed in 0.{}s", "Exit code 1\nother"
    errors = [one, one, "", one, one, other, one, one, one, one]
    assert [notes(error.format(n)) for n, error in enumerate(errors)] == [0] * 8 + [1, 0]
    assert [notes(other), notes(other), notes(other, agent_id="helper"), notes(other)] == [0, 0, 0, 1]


def test_only_an_edit_that_raises_a_red_figure_is_denied_and_the_way_out_lowers_no_limit(box, enforced):
    box.commit({".claude/agentdoc.json": '{"budget": {"yellow": {"files": 10, "loc": 150}}}'})
    fill(box, 11)
    assert "permissionDecision" not in propose(box, "src/0", lines=5)
    assert propose(box, "src/0", lines=200)["permissionDecision"] == "deny"
    assert "--files 16 --loc 150 " in propose(box)["permissionDecisionReason"]


@pytest.mark.parametrize(
    "settings, lines, is_told", [({}, 1, False), ({}, 100, True), ({"remark_from_loc": 1}, 1, True)]
)
def test_advice_passes_over_a_few_lines_in_many_files(box, settings, lines, is_told):
    box.configure(budget=settings)
    box.commit()
    fill(box, 6)
    assert ("yellow" in str(propose(box, lines=lines))) == is_told


def test_the_hooks_count_neither_a_followed_document_nor_an_untracked_secret(box, enforced):
    box.run("doc", "new", "chat.md")
    box.fill({"chat.md": box.read("chat.md") + "x\n" * 900, ".env": "A=1\n" * 900})
    assert propose(box) == {}
    box.git("add", ".env")
    box.prompt()
    assert propose(box)["permissionDecision"] == "deny"
