"""Mutated input through every parser.

FUZZ_ROUNDS sets how many inputs each parser gets. The caps on time and memory are there to stop a runaway, and are
far above what a sound parser needs on a slow machine.
"""

import faulthandler
import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
import test_document_functions
import test_edit_repair
import test_patch_rules
import test_shell
import test_yaml
from in_process import call, deliver
from sandbox import LONG, PAYLOADS
from steady import unhurried

import agentdoc_hooks as hooks

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 1500 if LONG else 80))
SPLINTERS = [
    *"\n\r\t\0 \\'\"`$(){}[]<>|&;#*?~:,-+=@!\ufeff\u2028\udc80é²",
    "\r\n",
    "9" * 5000,
    "-1",
    "0",
    "<!--",
    "-->",
    "```",
]


def mutated(rng, seeds):
    text = rng.choice(seeds)
    for _ in range(rng.randint(1, 4)):
        start = rng.randint(0, len(text))
        end, other = start + rng.choice([0, 0, 1, 3, 20, 999]), rng.choice(seeds)
        at = rng.randint(0, len(other))
        pieces = [rng.choice(SPLINTERS), "", other[at : at + rng.randrange(40)], text[start:end] * rng.choice([2, 50])]
        text = text[:start] + rng.choice(pieces) + text[end:]
    return text


def encoded(text):
    return text.encode("utf-8", "surrogateescape")


def save(name, text):
    path = Path(name).absolute()
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(encoded(text))
    return path


def send(name, session, **fields):
    return deliver({"hook_event_name": name, "session_id": session, "cwd": os.getcwd(), **fields})


def run(*arguments):
    out, err = call(*arguments)
    assert "internal error" not in err, err
    return out, err


def commands(rng):
    command = mutated(rng, test_shell.WRITES + test_shell.DOES_NOT)
    assert hooks.wrote(command, "f", cwd="/w", home="/h") in (True, False)


def labels(rng):
    """The start of a prompt is stored with each change, as that of a command is."""
    spool = Path.home() / ".local/state/agentdoc/events.jsonl"
    spool.unlink(missing_ok=True)
    turn = f"turn-{rng.random()}"
    send("UserPromptSubmit", "s", prompt=mutated(rng, test_shell.WRITES + test_shell.DOES_NOT), prompt_id=turn)
    send("PostToolUse", "s", tool_name="Write", tool_use_id=turn, tool_input={"file_path": "a.txt"}, prompt_id=turn)
    record = json.loads(spool.read_bytes().splitlines()[-1])
    assert len(record["agentdoc"].get("prompt", "")) <= 120


def diffs(rng):
    cases = [*test_patch_rules.LANDS.values(), *test_patch_rules.REFUSED.values()]
    original, diff, _ = rng.choice(cases)
    original = mutated(rng, [original]) if rng.random() < 0.3 else original
    diff = mutated(rng, [diff, diff, diff, rng.choice(cases)[1]])
    result = hooks.apply_diff(original, diff, strategy=rng.choice(["auto"] * 6 + test_patch_rules.STRATEGIES))
    assert (result.content is None) == (result.error is not None) == (not result.success)


def edits(rng):
    case = list(rng.choice(list(test_edit_repair.REPAIRS.values()))[:3])
    at = rng.randrange(3)
    case[at] = mutated(rng, [case[at]])
    text, old, new = case
    failure = test_edit_repair.failure(save("f", text), old, new, rng.random() < 0.2)
    deliver(failure)
    read = {"tool_name": "Read", "tool_input": failure["tool_input"], "tool_response": "1\ttext"}
    edit = {**read, "tool_name": "Edit", "tool_response": f"<tool_use_error>{failure['error']}</tool_use_error>"}
    reply = send("PostToolBatch", f"s{rng.getrandbits(64)}", tool_calls=[read, edit])
    is_text = text and "\0" not in text and "\udc80" not in text
    assert not is_text or "about the failed Edit" in reply["additionalContext"]


DOCUMENT = """---
agent_doc_format: template
---
<!-- agent:exchange -->
❯ Why?
### Re: a (HEAD)
<!-- /agent:exchange -->
"""
DOCUMENTS = [DOCUMENT + test_document_functions.QUEUE, DOCUMENT + "In order:\n- a\n- /b\ndo queue\npreset x\n"]


def documents(rng):
    old, new = mutated(rng, DOCUMENTS), mutated(rng, DOCUMENTS)
    save("chat.md", old)
    run("doc", "add", "chat.md")
    send("UserPromptSubmit", "s", prompt="go")
    send("Stop", "s")
    save("chat.md", new)
    out, err = run("diff", "chat.md")
    assert err or ("the user changed" in out and "<diff>" in out)
    assert hooks.strip_comments(hooks.strip_comments(new)) == hooks.strip_comments(new)
    assert hooks.classify_diff(new) and hooks.is_stale_snapshot(old, new) in (True, False)


def yaml(rng):
    text = mutated(rng, [test_yaml.SAMPLE, "diff_budget:\n  files: 9\n  rationale: 'x'\nscope: [a, {b: c}]\n"])
    save(".ravenclaude/diff-budget.yaml", text)
    save("brief.md", f"---\n{text}\n---\n")
    for arguments in ([], ["--brief", "brief.md"]):
        out, err = run("budget", *arguments)
        assert out.startswith("GREEN")
        assert all(", line " in line for line in err.split("\n") if line), err


def payloads(rng):
    """Mutated events, in one session after another. Nothing may reach the error log but a refusal of the input."""
    payload = json.loads(json.dumps(rng.choice(list(PAYLOADS.values()))).replace('"/project', f'"{os.getcwd()}'))
    payload.update(session_id=f"s{rng.randrange(3)}", tool_use_id=f"t{rng.randrange(30)}")
    text = json.dumps(payload)
    owner = rng.choice([payload, payload.get("tool_input", payload), None])
    if owner:
        key = rng.choice(list(owner))
        owner[key] = mutated(rng, [str(owner[key]).replace(os.getcwd(), ".")]).lstrip("/~").replace("..", "")
    call("hook", stdin=encoded(json.dumps(payload) if owner else mutated(rng, [text])))


def fuzz(name, rounds):
    vars(hooks).update(unhurried())
    stderr = os.dup(2)  # The original is redirected during each call.
    for seed in range(rounds):
        faulthandler.dump_traceback_later(20, exit=True, file=stderr)
        try:
            globals()[name](random.Random(seed))
        except BaseException:
            print(f"seed {seed}", file=sys.stderr)
            raise


CAPPED = """
import resource, sys
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
sys.path[:0] = sys.argv[3:]
import test_fuzz
test_fuzz.fuzz(sys.argv[1], int(sys.argv[2]))
"""


@pytest.mark.parametrize("parser", [commands, labels, diffs, edits, documents, yaml, payloads])
def test_mutated_input(rough_box, parser):
    box = rough_box
    box.write("a.txt", "one\ntwo\n")
    argv = [sys.executable, "-B", "-c", CAPPED, parser.__name__, str(ROUNDS), *sys.path]
    done = subprocess.run(argv, env=box.env, cwd=box.project, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert [line for line in box.errors().splitlines() if "not a JSON object" not in line] == []
