"""Failed Edits, in the real client."""

import json
import shutil

import pytest
from client import edit, read, subagent
from sandbox import MODULE, changed_lines
from test_edit_repair import REFUSALS, REPAIRS

TEXT, OLD, NEW, REPAIRED = REPAIRS["spaces for tabs"]


def attempt_each(box, client, cases):
    paths = [box.write(f"{number}.txt", case[0]) for number, case in enumerate(cases.values())]
    edits = [edit(path, *case[1:3]) for path, case in zip(paths, cases.values())]
    model = client.play([read(path) for path in paths], *edits)
    return {name: (box.read(paths[number]), model.after(number + 2)) for number, name in enumerate(cases)}


def near_miss(box, client, **options):
    path = box.write("a.txt", TEXT)
    return client.play(read(path), edit(path, OLD, NEW), **options).after(2)


def test_each_repair_lands_and_the_model_gets_one_line(box, client):
    box.configure(budget={"mode": "off"})  # Or it would speak of so many files.
    outcomes = attempt_each(box, client, REPAIRS)
    assert {name: text for name, (text, _) in outcomes.items()} == {name: case[3] for name, case in REPAIRS.items()}
    for _, told in outcomes.values():
        assert told.count("agentdoc") == 1 and "applied at line" in told and "tool_use_error" not in told
    assert len(box.log()) == len(REPAIRS) and changed_lines(box.log()[0]) == ["-\tb()", "+\tc()", "+\td()"]


def test_each_refusal_leaves_the_file_and_gives_a_hint(box, client):
    cases = {**REFUSALS, "several exact matches": ("x\ny\nx\n", "x", "z", "at lines 1, 3")}
    for name, (text, told) in attempt_each(box, client, cases).items():
        assert text == cases[name][0] and "tool_use_error" in told and told.count(cases[name][3]) == 1, name


def test_a_subagents_edit_is_repaired(box, client):
    path = box.write("a.txt", TEXT)
    client.play(subagent(), read(path), edit(path, OLD, NEW), "finished")
    assert box.read(path) == REPAIRED and box.log()[0]["agent"] == "general-purpose"


@pytest.mark.parametrize("guard", ["rule", "hook"])
def test_a_permission_denial_still_holds(box, client, guard):
    hook = {"matcher": "Edit", "hooks": [{"type": "command", "command": "echo denied by a hook >&2; exit 2"}]}
    guards = {"rule": {"permissions": {"deny": ["Edit(a.txt)"]}}, "hook": {"hooks": {"PreToolUse": [hook]}}}
    box.write(".claude/settings.json", json.dumps(guards[guard]))
    told = near_miss(box, client, expect_hook_errors=True)
    assert box.read("a.txt") == TEXT and "denied" in told and "applied at" not in told


@pytest.mark.parametrize("damage", ["no bridge", "hint mode", "bad script", "bad answer"])
def test_without_a_working_bridge_the_edit_fails_as_usual_with_a_hint(box, client, damage):
    script = box.claude / "skills/agentdoc/hooks/bridge.js"
    if damage == "no bridge":
        shutil.rmtree(box.claude / "skills")
    elif damage == "hint mode":
        box.configure(patch={"mode": "hint"})
    else:
        old, new = ("export", "export }") if damage == "bad script" else ('["/bin/sh"]', '["/bin/echo"]')
        script.write_text(script.read_text().replace(old, new))
    told = near_miss(box, client)
    assert box.read("a.txt") == TEXT and "String to replace not found" in told and "but for its indentation" in told
    assert ("FAIL bridge" in box.run("doctor", status=None).out) == damage.startswith("bad")


@pytest.mark.parametrize("beside_users", [False, True])
def test_a_vendored_bridge(box, client, beside_users):
    box.install("--project")
    beside_users or box.run("uninstall")
    client.trust_project()
    assert near_miss(box, client).count("applied at line") == 1 and box.read("a.txt") == REPAIRED


def test_the_bridge_alone_for_a_copy_made_by_hand(box, client):
    box.run("uninstall")
    copy = box.write(box.root / 'it\'s "mine" `${x}`' / "agentdoc_hooks.py", MODULE.read_bytes())
    assert box.spawn(["python3", copy, "install", "--bridge-only"]).returncode == 0
    assert not (box.claude / "settings.json").exists()
    assert "applied at line" in near_miss(box, client) and box.read("a.txt") == REPAIRED
    assert (
        box.spawn([client.binary, "plugin", "validate", box.claude / "skills/agentdoc"], env=client.env()).returncode
        == 0
    )
