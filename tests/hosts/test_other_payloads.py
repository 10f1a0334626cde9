"""The other hosts' real payloads, without their clients."""

import json
import random

import pytest
from sandbox import ROOT, changed_lines

import agentdoc_hooks as hooks

TEXT = (ROOT / "tests/helpers/other_payloads.json").read_text(encoding="utf-8")
each_host = pytest.mark.parametrize("host", ["codex", "gemini", "copilot"])


def payloads(box, host):
    return json.loads(TEXT.replace('"/project', f'"{box.project}'))[host]


def lines_from(box, payload):
    return [json.loads(line) for line in box.run("hook", stdin=json.dumps(payload)).out.splitlines()]


@each_host
def test_the_host_is_known_by_its_payloads_alone(box, host):
    box.commit({"a.py": "def f():\n\tx = 1\n\treturn x\n"})
    real = payloads(box, host)
    box.send_all([real["session start"], real["prompt"], real["edit before"]])
    box.write("a.py", "def f():\n\tx = 2\n\treturn x\n")
    box.send_all([real["edit after"], real["failed shell before"]])
    box.write("f.txt", "a\n")
    box.send_all([real["failed shell after"], real["stop"], real["session end"]])
    cards = [(card["host"], card["prompt"], changed_lines(card)) for card in box.log()]
    assert cards == [(host, "work", ["-\tx = 1", "+\tx = 2"]), (host, "work", ["+a"])]
    assert f" {host} " in box.run("log", "--stat").out


@each_host
def test_no_payload_faults_even_with_a_field_of_the_wrong_type(box, host):
    box.commit({"a.py": "def f():\n\tx = 1\n"})
    rng = random.Random(18)
    real = list(payloads(box, host).values())
    spoiled = []
    for payload in map(json.loads, map(json.dumps, real * 4)):
        part = rng.choice([payload, *(value for value in payload.values() if value and isinstance(value, dict))])
        part[rng.choice(list(part))] = rng.choice([None, 7, [], {}, "", "\0", "*** Update File: x\n*** End Patch"])
        spoiled.append(payload)
    assert all(isinstance(reply, dict) for reply in box.send_all(real + spoiled))


def test_each_denial_has_its_hosts_own_form_and_nothing_else(box):
    box.commit({".ravenclaude/diff-budget.yaml": "red:\n  files: 2\n"})
    box.write("other", "x\n")
    codex, gemini, copilot = (lines_from(box, payloads(box, host)["create before"]) for host in json.loads(TEXT))
    denial = {"hookEventName", "permissionDecision", "permissionDecisionReason"}
    assert (
        codex[0].keys() == {"hookSpecificOutput", "systemMessage"} and codex[0]["hookSpecificOutput"].keys() == denial
    )
    assert gemini[0].keys() == {"decision", "reason", "systemMessage"} and gemini[0]["decision"] == "deny"
    assert copilot[0]["type"] == "progress" and copilot[1]["hookSpecificOutput"].keys() == denial


@pytest.mark.parametrize("name", ["preToolUse", "afterFileEdit", "beforeShellExecution", "PreToolUse", "stop"])
def test_cursors_payloads_are_passed_over(box, name):
    fields = {"conversation_id": "c", "workspace_roots": [str(box.project)], "tool_name": "Write", "timestamp": "1"}
    assert lines_from(box, {"hook_event_name": name, **fields, "tool_input": {"file_path": "a"}}) == []
    assert not box.state.exists()


def test_copilots_long_command_ends_with_its_notification(box):
    box.commit({"a": "one\n"})
    real = payloads(box, "copilot")
    names = ["session start", "prompt", "background shell before", "background shell after"]
    box.send_all([real[name] for name in [*names, "shell finished, as notification", "stop"]])
    box.write("mine", "typed later\n")
    box.send_all([real["prompt"]])
    assert box.log() == []


def test_a_rewritten_patch_gives_exactly_what_was_meant(tmp_path):
    """Even in a file of few distinct lines, where three lines of context would fit an earlier place."""
    rng = random.Random(18)
    for _ in range(300):
        old = [rng.choice(["a", "\tb", "", "  b"]) for _ in range(rng.randrange(1, 40))]
        new = list(old)
        at = rng.randrange(len(new))
        new[at : at + rng.randrange(2)] = ["\tnew"] * rng.randrange(1, 3)
        text, meant = ("\n".join([*lines, ""]) for lines in (old, new))
        patch = hooks.HostPatch(hooks.HostPatch.whole(["*** Update File: f\n@@\n-x\n+y\n"]), "/", hooks.CODEX_RULES)
        rewritten = patch.as_call("patch", str).rewrite({"/f": (text, meant)})
        if rewritten:
            file = hooks.HostPatch(rewritten, "/", hooks.CODEX_RULES).as_call("patch", str).files[0]
            assert file.predict(text.encode()) == meant.encode()
        assert rewritten or not old[-1]
