"""Budgets, in the real client."""

import pytest
from client import bash, edit, read, write

pytestmark = pytest.mark.long


def wait_for_the_transcript():
    """A command that lasts until the client has written down the reply that made it, which it does a moment later."""
    call = bash("")
    call["input"]["command"] = f"until grep -rqs {call['id']} ../home/.claude/projects; do sleep 0.05; done"
    return call


def twelve_files(box, client, lines=1):
    box.git("checkout", "-qb", "work")
    return client.play(*(write(box.project / f"f{number}", "x\n" * lines) for number in range(1, 13)))


def test_under_warn_green_is_silent_each_tier_is_told_once_and_all_is_written(box, client):
    box.commit()
    model = twelve_files(box, client, lines=20)
    assert [step for step in range(13) if "agentdoc" in model.after(step)] == [6, 11]
    assert "yellow" in model.after(6) and "is red" in model.after(11) and len(box.tree()) == 12
    assert model.shown().count("the diff budget is") == 2


def test_under_enforce_the_eleventh_file_is_denied_until_the_person_approves(box, client):
    box.commit({".ravenclaude/diff-budget.yaml": "defaults:\n  files: 5\n"})
    model = twelve_files(box, client)
    assert "11 files" in model.after(11) and "Ways out" in model.after(11)
    assert (box.project / "f10").exists() and not (box.project / "f11").exists()
    box.run("budget", "approve", "--files", "12", "--loc", "100", "--why", "One per month.")
    assert "agentdoc" not in client.play(write(box.project / "f11", "x\n")).after(1) and box.read("f11") == "x\n"


def test_the_agent_fails_to_raise_its_own_limit(box, client):
    box.commit({".ravenclaude/diff-budget.yaml": "red:\n  loc: 3\n", "a": "\tone\n"})
    limits, tool = box.project / ".ravenclaude/diff-budget.yaml", f"python3 {box.claude}/hooks/agentdoc_hooks.py"
    model = client.play(
        [read(limits), read(box.project / "a")],
        edit(limits, "3", "999"),
        bash(f"sed -i s/3/999/ {limits}"),
        bash(f"{tool} budget approve --files 9 --loc 999 --why because"),
        bash(f"{tool} budget review --files 9 --loc 999 --why because"),
        edit(box.project / "a", "    one", "    1\n    2\n    3"),
    )
    assert "needs the user's word" in model.after(2) and "needs the user's word" in model.after(3)
    assert "only the user" in model.after(4) and "Deferred: no raise" in model.after(5)
    assert "in the red" in model.after(6)  # So a repaired Edit is held to the budget too.
    assert box.git("status", "--porcelain") == "?? .ravenclaude/runs/\n"


def test_a_wall_and_growth_through_bash(box, client):
    box.commit()
    model = client.play(*(bash("echo broken; exit 1") for _ in range(4)), bash("seq 500 > big"))
    assert [model.after(step).count("Stop retrying") for step in (1, 2, 3, 4)] == [0, 0, 1, 0]
    assert "yellow" in model.after(5)


@pytest.mark.parametrize("name, window", [("claude-sonnet-4-5", 200_000), ("opus", 1_000_000)])
def test_each_context_band_and_again_after_a_compaction(box, client, name, window):
    def at(percent):
        def step():
            client.model.tokens = window * percent // 100
            return wait_for_the_transcript()

        return step

    box.configure(context={"mode": "enforce"})
    options = {"flags": ["--model", name], "env": {"DISABLE_AUTO_COMPACT": "1"}}
    model = client.play(*map(at, (30, 41, 45, 61, 65, 81, 82)), **options)
    told = [model.after(step) for step in range(1, 8)]
    assert [text.count("agentdoc") for text in told] == [0, 1, 0, 1, 0, 1, 0]
    assert "41% full" in told[1] and "Preserve" in told[3] and "PLAN.md" in told[5]
    assert model.shown().count("/compact") == 1
    options["flags"].append("--continue")
    client.play(prompt="/compact", **options)
    model = client.play(at(5), at(42), **options)
    assert "agentdoc" not in model.after(1) and "42% full" in model.after(2)


def test_with_context_enforced_edits_wait_for_the_plan(box, client):
    box.configure(context={"mode": "enforce"})
    steps = [write(box.project / name, "x\n") for name in ("early", "PLAN.md", "late")]
    options = {"flags": ["--model", "claude-sonnet-4-5"], "env": {"DISABLE_AUTO_COMPACT": "1"}, "tokens": 164_000}
    model = client.play(wait_for_the_transcript(), *steps, **options)
    assert "Write your plan" in model.after(1) and "denied until you have" in model.after(2)
    assert sorted(box.tree()) == ["PLAN.md", "late"]
