"""What only the user's own settings switch on: the patch tool, the architect, compaction, and waking."""

import json
import time

import pytest
from client import bash, read, use, write
from interactive import session
from sandbox import changed_lines

pytestmark = pytest.mark.long

PATCH = "@@ ... @@\n if a:\n-    b()\n+    c()\n"
ACCEPTING = {"flags": ["--permission-mode", "acceptEdits"], "allowed": "Read"}


def patch(path, diff=PATCH):
    return use("mcp__agentdoc__apply_diff", path=path, diff=diff)


def test_a_project_cannot_switch_any_on(box, client):
    asked = {"patch": {"tool": True}, "budget": {"architect": "x"}, "context": {"compact": True}}
    box.configure("project", **asked, documents={"wake": True})
    model = client.play("done")
    assert "apply_diff" not in str(model.requests) and model.shown().count("outside your own") == 4


def test_the_patch_tool_is_recorded_and_budgeted_like_an_edit(box, client):
    box.configure(patch={"tool": True}, budget={"mode": "enforce"})
    box.commit({"a.py": "if a:\n\tb()\n"})
    before = box.tree()
    big = "@@ ... @@\n if a:\n" + "+    more()\n" * 900
    steps = [patch("a.py"), patch("a.py", "@@\n-absent\n+x\n"), patch("a.py", big), patch("new/b", "@@\n+b\n")]
    model = client.play(*steps, **ACCEPTING, expect_hook_errors=True)
    assert "modified a.py" in model.after(1) and "a.py:" in model.after(2) and "in the red" in model.after(3)
    assert [changed_lines(card) for card in box.log()] == [["-\tb()", "+\tc()"], ["+b"]]
    assert box.tree()["new/b"] == (b"b\n", 0o100644)
    box.restore()
    assert box.tree() == before


@pytest.mark.parametrize("why", ["not allowed", "plan", "Edit(a.py)", "Read(a.py)", "outside"])
def test_the_patch_tool_obeys_edits_permissions(box, client, why):
    box.configure(patch={"tool": True})
    name = "../a.py" if why == "outside" else "a.py"
    box.write(name, "if a:\n\tb()\n")
    mode = {"not allowed": "default", "plan": "plan"}.get(why, "acceptEdits")
    rules = ["--disallowedTools", why] if "(" in why else []
    model = client.play(patch(name), flags=["--permission-mode", mode, *rules], allowed="Glob")
    assert "apply_diff" in str(model.requests[0]["tools"]) and box.read(name) == "if a:\n\tb()\n"


@pytest.mark.parametrize(
    "answer, outcome",
    [("approve: one table", "Approved"), ("reject: split it", "Rejected"), ("Hard to say", "Deferred")],
)
def test_the_architect_gives_the_verdict(box, client, answer, outcome):
    box.configure(budget={"mode": "enforce", "architect": "elder"})
    box.write(box.claude / "agents/elder.md", "---\nname: elder\ndescription: Judges\n---\nYou are the elder.\n")
    box.commit({"a": "one\n"})
    review = f"python3 {box.claude}/hooks/agentdoc_hooks.py budget review --files 3 --loc 2000 --why 'a long table'"
    model = client.play(bash(review), answer, write(box.project / "big", "x\n" * 900), expect_hook_errors=True)
    assert "You are the elder" in json.dumps(model.requests[1]["system"]) and "a long table" in model.after(1)
    assert outcome in model.after(2) and (box.project / "big").exists() == (outcome == "Approved")


def test_the_context_is_compacted_between_turns_with_what_to_preserve(box, client):
    box.configure(context={"compact": True})
    with session(client, bash("true"), "all finished", "the summary", allowed="Bash", tokens=650_000) as screen:
        screen.expect("all finished")
        screen.wait_for(lambda: not client.model.steps)
        assert "the errors still open" in json.dumps(client.model.requests[2]["messages"][-1])


def pause(screen, seconds):
    end = time.monotonic() + seconds
    screen.wait_for(lambda: time.monotonic() > end)


def test_a_finished_save_starts_a_turn_and_nothing_else_does(box, client):
    box.configure(documents={"wake": True})
    box.run("doc", "new", "chat.md")
    path = box.project / "chat.md"
    start = box.read(path)
    box.commit()
    box.shell(
        "git checkout -qb other; echo 'Is this from a branch?' >> chat.md; git commit -qam x; git checkout -q main"
    )
    asked = start + "Why is it blue?\n"
    steps = ["ready", read(path), write(path, asked + "\n## Assistant\n\nScattering.\n"), "answered"]
    with session(client, *steps, allowed="Read,Write") as screen:
        screen.expect("ready")
        box.git("checkout", "-q", "other")
        pause(screen, 3)
        box.git("checkout", "-q", "main")
        box.write(path, start + "Why is it\n")
        pause(screen, 3)
        assert len(client.model.requests) == 1
        box.write(path, asked)
        screen.expect("answered")
        pause(screen, 3)
        box.undo()
        pause(screen, 3)
    assert "Why is it blue?" in client.model.after(1) and len(client.model.requests) == 4
