"""Mutated input through every parser.

FUZZ_ROUNDS sets how many inputs each parser gets. The caps on time and memory are there to stop a runaway, and are
far above what a sound parser needs on a slow machine.
"""

import json
import os
import random
import subprocess
import sys

import pytest
import test_document_functions
import test_edit_repair
import test_patch_rules
import test_shell
import test_yaml
from sandbox import PAYLOADS, ROOT

import agentdoc_hooks as hooks

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "1500"))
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


def commands(rng):
    command = mutated(rng, test_shell.WRITES + test_shell.DOES_NOT)
    assert hooks.wrote(command, "f", cwd="/w", home="/h") in (True, False) and len(hooks.label_for(command)) <= 120


def diffs(rng):
    cases = [*test_patch_rules.LANDS.values(), *test_patch_rules.REFUSED.values()]
    original, diff, _ = rng.choice(cases)
    original = mutated(rng, [original]) if rng.random() < 0.3 else original
    diff = mutated(rng, [diff, diff, diff, rng.choice(cases)[1]])
    result = hooks.apply_diff(original, diff, strategy=rng.choice(["auto"] * 5 + [*hooks.STRATEGIES]))
    assert (result.content is None) == (result.error is not None) == (not result.success)


def edits(rng):
    case = list(rng.choice(list(test_edit_repair.REPAIRS.values()))[:3])
    at = rng.randrange(3)
    case[at] = mutated(rng, [case[at]])
    assert hooks.edit_hint(*case, rng.random() < 0.2, quoting=True)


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
    report = hooks.make_report(old, new)
    assert not report or all(report.parts("name"))
    assert hooks.strip_comments(hooks.strip_comments(new)) == hooks.strip_comments(new)
    assert hooks.classify_diff(new) and hooks.is_stale_snapshot(old, new) in (True, False)


def yaml(rng):
    text = mutated(rng, [test_yaml.SAMPLE, "diff_budget:\n  files: 9\n  rationale: 'x'\nscope: [a, {b: c}]\n"])
    settings = hooks.Settings()
    settings.add_file("f.yaml", lambda _: hooks.Content("file", hooks.encode(text)))
    assert all(", line " in error for error in settings.errors) and hooks.configured_limits(settings)
    try:
        hooks.parse_brief("brief", f"---\n{text}\n---\n", hooks.Size(5, 400))
    except hooks.Problem as problem:
        assert ", line " in str(problem)


def payloads(rng):
    """Mutated events, in one session after another. Nothing may reach the error log but a refusal of the input."""
    payload = json.loads(json.dumps(rng.choice(list(PAYLOADS.values()))).replace('"/project', f'"{os.getcwd()}'))
    payload.update(session_id=f"s{rng.randrange(3)}", tool_use_id=f"t{rng.randrange(30)}")
    text = json.dumps(payload)
    owner = rng.choice([payload, payload.get("tool_input", payload), None])
    if owner:
        key = rng.choice(list(owner))
        owner[key] = mutated(rng, [str(owner[key]).replace(os.getcwd(), ".")]).lstrip("/~").replace("..", "")
    hooks.read_payload = lambda: hooks.encode(json.dumps(payload) if owner else mutated(rng, [text]))
    hooks.handle_event("")


def fuzz(name, rounds):
    for seed in range(rounds):
        try:
            with hooks.TimeLimit(20):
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


@pytest.mark.parametrize("parser", [commands, diffs, edits, documents, yaml, payloads])
def test_mutated_input(rough_box, parser):
    box = rough_box
    box.write("a.txt", "one\ntwo\n")
    argv = [sys.executable, "-B", "-c", CAPPED, parser.__name__, str(ROUNDS), ROOT, ROOT / "tests"]
    done = subprocess.run(argv, env=box.env, cwd=box.project, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert [line for line in box.errors().splitlines() if "not a JSON object" not in line] == []
