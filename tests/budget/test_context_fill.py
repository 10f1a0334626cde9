import json

import pytest

BOUNDARY = {"type": "system", "subtype": "compact_boundary", "compactMetadata": {"postTokens": 9000}}


@pytest.fixture(autouse=True)
def enforced(box):
    """Only then does the first band speak."""
    box.configure(context={"mode": "enforce"})


def add(box, *records, name="chat.jsonl"):
    path = box.root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as transcript:
        transcript.writelines(json.dumps(record) + "\n" for record in records)


def used(percent):
    kinds = ("input", "cache_creation_input", "cache_read_input", "output")
    return {"type": "assistant", "message": {"usage": {f"{kind}_tokens": percent * 2500 for kind in kinds}}}


def step(box, *records, **fields):
    add(box, *records)
    return box.send("PostToolBatch", tool_calls=[], **fields)


def test_each_band_speaks_once_and_again_after_a_compaction(box):
    notes = [step(box, used(percent)).get("additionalContext", "") for percent in (39, 40, 59, 60, 79, 80, 95)]
    assert [bool(note) for note in notes] == [False, True, False, True, False, True, False]
    assert "candidate" in notes[1] and "decisions" in notes[3] and "PLAN.md" in notes[5]
    assert step(box, BOUNDARY) == {} and "45%" in step(box, used(45))["additionalContext"]
    assert "/compact" in step(box, used(85))["systemMessage"] and step(box) == {}


def test_the_size_is_never_assumed(box):
    assert step(box, used(10), context_window=None) == {}
    box.configure(context={"mode": "enforce", "window": 200_000})
    assert "50%" in step(box, context_window=None)["additionalContext"]


@pytest.mark.parametrize(
    "noise", [used(0), {**used(90), "isSidechain": True}, {"type": "user", "text": "x" * 2_000_000}]
)
def test_other_lines_at_the_end_are_passed_over(box, noise):
    assert "45%" in step(box, used(45), noise)["additionalContext"]


def test_a_subagent_has_its_own_transcript(box):
    add(box, used(65), name="chat/subagents/agent-a1.jsonl")
    assert step(box, used(10), agent_id="a1").keys() == {"hookEventName", "additionalContext"}
    assert step(box) == {}


@pytest.mark.parametrize("mode, decision", [("enforce", "deny"), ("warn", None)])
def test_under_enforce_edits_wait_for_the_plan(box, mode, decision):
    def decided(name):
        return box.begin("Write", {"file_path": str(box.project / name), "content": ""}).reply.get("permissionDecision")

    box.configure(context={"mode": mode, "plan": "notes/plan.md", "plan_at": 70})
    box.write("notes/plan.md", "an old plan")
    add(box, used(71))
    assert (decided("a"), decided("notes/plan.md"), decided("a")) == (decision, None, decision)
    box.tool_write("notes/plan.md", "the plan")
    assert decided("a") is None


def test_the_last_main_iteration_is_the_context(box):
    iterations = [{"type": kind, "input_tokens": 430_000} for kind in ("message", "advisor_message", "message")]
    record = {"type": "assistant", "message": {"usage": {"input_tokens": 860_000, "iterations": iterations}}}
    assert "43% full" in step(box, record)["additionalContext"]


def test_the_person_is_told_when_the_plan_is_asked_for(box):
    step(box, used(65))
    assert "write its plan to PLAN.md" in step(box, used(85))["systemMessage"]


def test_by_default_the_first_band_is_silent(box):
    box.configure()
    assert step(box, used(45)) == {} and "compaction is near" in step(box, used(60))["additionalContext"]


def test_a_fill_from_before_a_compaction_is_not_reported_after_it(box):
    old = {**used(85), "timestamp": "2020-01-01T10:00:00.000Z"}
    box.send("SessionStart", source="compact")
    assert step(box, old) == step(box, BOUNDARY, old) == {}


@pytest.mark.parametrize("name", ["plan.md", "PLAN.md"])
def test_the_plan_is_never_a_file_that_is_there(box, name):
    box.write(name, "the person's own\n")
    assert "your plan to PLAN-2.md" in step(box, used(85))["additionalContext"]
    assert "permissionDecision" not in box.tool_write("PLAN-2.md", "plan\n").reply
    assert "your plan to PLAN-2.md" in (step(box, BOUNDARY) or step(box, used(85)))["additionalContext"]
