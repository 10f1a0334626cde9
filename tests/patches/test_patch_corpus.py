"""The engine against damaged patches of real files, and against seeded random input."""

import difflib
import io
import random

import corpus
import pytest
from sandbox import LONG

import agentdoc_hooks as hooks


def test_nearly_all_land_and_none_lands_wrongly():
    """The rate is over all dialects, because one dialect's share is too small a sample. The benchmark has each."""
    cases = list(corpus.cases(seed=0, each=6 if LONG else 2))
    outcomes = [corpus.outcome(case, hooks.apply_diff(case.original, case.diff).content) for case in cases]
    assert [case for case, outcome in zip(cases, outcomes) if outcome == "wrong"] == []
    appliable = [outcome for case, outcome in zip(cases, outcomes) if case.kind in corpus.LANDS]
    assert appliable.count("right") >= 0.98 * len(appliable)


AWKWARD = [
    "a",
    "b",
    "",
    " ",
    "\ta",
    "  a ",
    "-- a",
    "++ b",
    "@@ -1 +1 @@",
    "=======",
    "```",
    "\\ x",
    "é",
    "\ufeff",
    "a\rb",
]
AWKWARD += ["<<<<<<< SEARCH", "*** End Patch", "1\ta", "\f", "\u2028", "- x", "diff --git a/x b/x", "\udc80"]


def random_text(rng, pool):
    endings = rng.choice([["\n"], ["\n"], ["\r\n"], ["\n", "\r\n"]])
    return [rng.choice(pool) + rng.choice(endings) for _ in range(rng.randrange(25))]


def mutated(rng, lines, pool):
    lines = list(lines)
    for _ in range(rng.randint(1, 3)):
        at = rng.randint(0, len(lines))
        lines[at : at + rng.randrange(3)] = random_text(rng, pool)[: rng.randrange(4)]
    return lines


def lines_of(text):
    return io.StringIO(text, newline="\n").readlines()


def exact_diff(old, new, context):
    lines = difflib.unified_diff(lines_of(old), lines_of(new), "a/f", "b/f", n=context)
    return "".join(line if line.endswith("\n") else line + "\n\\ No newline at end of file\n" for line in lines)


@pytest.mark.parametrize("strategy", ["auto", "unified"])
def test_an_exact_diff_of_any_two_texts_round_trips(strategy):
    rng = random.Random(strategy)
    for _ in range(4000):
        pool = rng.sample(AWKWARD, rng.choice([1, 2, 4, len(AWKWARD)]))
        lines = random_text(rng, pool)
        old, new = ("".join(side)[: rng.choice([None, None, -1])] for side in (lines, mutated(rng, lines, pool)))
        if old != new:
            diff = exact_diff(old, new, rng.choice([3, 3, 5]))
            result = hooks.apply_diff(old, diff, strategy=strategy, threshold=1)
            assert result.content == new, (old, diff, result.error)


def test_bytes_outside_the_change_never_move():
    rng = random.Random(5)
    for _ in range(400):
        dress = [(rng.choice(["", " ", "\t ", "\xa0"]), rng.choice(["\n", "\r\n"])) for _ in range(30)]
        lines = [f"call_{n}(’{n}’){space}{ending}" for n, (space, ending) in enumerate(dress)]
        at = rng.randrange(2, 27)
        body = [f"{' -'[n == at]}call_{n}('{n}')\n" + "+new\n" * (n == at) for n in range(at - 2, at + 3)]
        content = hooks.apply_diff("\ufeff" + "".join(lines), "@@\n" + "".join(body)).content
        assert content == "".join(["\ufeff", *lines[:at], "new" + dress[at][1], *lines[at + 1 :]])
