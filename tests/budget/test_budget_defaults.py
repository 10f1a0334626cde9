"""The budget advises unless someone has asked it to enforce, and counting it disturbs nothing."""

import json

import pytest
from test_budget_hooks import fill, propose


def band(box):
    request = json.dumps({"agentdoc_request": "band", "cwd": str(box.project)})
    return json.loads(box.run("hook", stdin=request).out or "{}").get("band")


@pytest.fixture
def yellow(box):
    box.commit({".claude/agentdoc.json": '{"budget": {"mode": "enforce"}}'})
    box.git("checkout", "-qb", "work")
    fill(box, 7)


def test_with_no_settings_the_model_gets_figures_and_no_orders(box):
    box.commit()
    fill(box, 15)
    told = propose(box)["additionalContext"]
    assert "16 files" in told and "advice" in told
    assert [word for word in ("most allowed", "shrink", "split") if word in told] == []
    assert band(box) is None
    box.configure(client={"band": True})
    assert band(box)["color"] == "error"


@pytest.mark.parametrize(
    "name, text, is_enforced",
    [
        (".claude/agentdoc.json", '{"budget": {"exempt_paths": ["docs/"], "base": "main", "count": "branch"}}', False),
        (".claude/agentdoc.json", '{"budget": {"yellow": {"files": 9}}}', True),
        (".claude/agentdoc.json", '{"budget": {"mode": "enforce"}}', True),
        (".ravenclaude/diff-budget.yaml", "exempt_paths: [docs/]\n", True),
    ],
)
def test_what_turns_enforcing_on(box, name, text, is_enforced):
    box.commit({name: text})
    fill(box, 15)
    assert (propose(box).get("permissionDecision") == "deny", bool(band(box))) == (is_enforced, is_enforced)


def test_an_approval_takes_its_figures_from_the_change(box, yellow):
    fill(box, 15)
    assert "up to 15 files" in box.run("budget", "approve", "--why", "a rename").out
    assert json.loads(box.run("budget", "--json").out)["tier"] == "green"


def test_a_new_factory_is_a_sign_and_an_old_one_is_none(box, yellow):
    box.git("checkout", "-q", "main")
    box.commit({"charts.py": "class ColourRegistry:\n    pass\n"})
    box.git("checkout", "-qB", "work")
    box.write("charts.py", box.read("charts.py") + "class ChartFactory:\n" + "    x = 1\n" * 900)
    reason = propose(box)["permissionDecisionReason"]
    assert "Sign: ChartFactory in charts.py" in reason and "ColourRegistry" not in reason


@pytest.mark.parametrize(
    "command, is_handed",
    [
        ("git push && gh pr create --title T --body 'Adds it'", True),
        ("glab mr create --fill", True),
        ("gh pr create --body '**Diff budget: yellow.** Rationale: a rename'", False),
        ("gh pr create --body-file ../body.md", False),
        ("gh pr view", False),
    ],
)
def test_a_yellow_pull_request_is_handed_the_paragraph(box, yellow, command, is_handed):
    paragraph = box.run("budget", "--markdown").out.strip()
    box.write("../body.md", paragraph)
    reply = box.begin("Bash", {"command": command}).reply
    assert (paragraph in reply.get("additionalContext", ""), "permissionDecision" in reply) == (is_handed, False)


@pytest.mark.parametrize("key", ["clean", "process"])
def test_no_hook_runs_a_filter_or_leaves_anything_in_git(box, yellow, key):
    box.commit({".gitattributes": "*.bin filter=big\n", "tracked.bin": "one\n"})
    box.shell(f"git config filter.big.{key} 'touch {box.project}/.git/ran; cat'; git config filter.big.required true")
    box.fill({"tracked.bin": "two\n" * 900, "untracked.bin": "row\n" * 900})
    before = sorted((box.project / ".git").rglob("*"))
    box.send("UserPromptSubmit", prompt="go", prelude="hooks.QUICK_COPY_FILES = 0")
    assert "11 files and 8 lines" in propose(box, "new.bin", lines=900)["permissionDecisionReason"]
    box.tool_script("echo three > tracked.bin")
    assert sorted((box.project / ".git").rglob("*")) == before


def test_no_hook_has_git_read_a_very_large_file(box, yellow):
    box.commit({"tracked.csv": "one\n"})
    box.fill({"tracked.csv": "two\n" * 9000, "untracked.csv": "row\n" * 9000})
    box.prelude += "\nhooks.MAX_PATCH_BYTES = 30_000"
    assert "10 files and 907 lines" in propose(box, "new", lines=900)["permissionDecisionReason"]
    assert json.loads(box.run("budget", "--json", status=1).out)["loc"] == 18_007


def test_the_person_is_told_once_when_an_enforced_budget_cannot_be_counted(rough_box):
    box = rough_box
    box.commit()
    box.configure(budget={"mode": "enforce"})
    box.prelude = "hooks.MEASURE_SECONDS = 0.05; hooks.count_work_tree = lambda *_: hooks.time.sleep(60)"
    assert ["not enforced" in propose(box).get("systemMessage", "") for _ in range(2)] == [True, False]


@pytest.mark.parametrize("mode, waits", [("warn", 1), ("enforce", 3)])
def test_advice_that_is_slow_to_count_costs_one_wait(rough_box, mode, waits):
    box = rough_box
    box.commit()
    box.configure(budget={"mode": mode})
    box.prelude = "hooks.MEASURE_SECONDS = 0.05; hooks.count_work_tree = lambda *_: hooks.time.sleep(60)"
    assert [propose(box).get("permissionDecision") for _ in range(3)] == [None] * 3
    assert box.errors().count("gave up") == waits


def test_a_branch_that_was_green_in_between_is_told_of_red_again(box):
    box.commit({".claude/agentdoc.json": '{"budget": {"mode": "enforce"}}'})
    for _ in range(2):
        box.prompt()
        box.tool_write("small", "x\n")
        assert "is red" in box.tool_bash("seq 900 > large").result["additionalContext"]
        box.restore()
