import json
import random

import pytest

import agentdoc_hooks as hooks

SAMPLE = """\
# Limits
defaults:
  files: 5
  loc: 400
red: {files: 11, loc: 801}   # anything over this is blocked
exempt_paths:
  - "docs/**/*.md"         # large
  - '**/it''s #1'
  - **/*.snap
why: >
  Two lines,
  # folded é
"""
TREE = {
    "defaults": {"files": 5, "loc": 400},
    "red": {"files": 11, "loc": 801},
    "exempt_paths": ["docs/**/*.md", "**/it's #1", "**/*.snap"],
    "why": "Two lines, # folded é",
}


def read(text):
    return hooks.Yaml("f.yaml", text).read()


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE,
        SAMPLE.replace("\n  ", "\n\t"),
        SAMPLE.replace("\n  ", "\n\xa0\xa0"),
        SAMPLE.replace("\n", "  \n\n").strip(),
        SAMPLE.replace("\n  - ", "\n- "),
        f"---\n{SAMPLE}...\n",
    ],
)
def test_as_people_save_it(saved):
    assert read(saved) == TREE


@pytest.mark.parametrize(
    "typed, meant",
    [
        (r'"caf\xE9 \u00e9 \U0001F600 \ud83d\ude00"', "café é 😀 😀"),
        (r'"a\tb\\n\"\e\_\/"', 'a\tb\\n"\x1b\xa0/'),
        ('"folded \\\n  \\ here"', "folded  here"),
        ('"one\n  two\n\n  three"', "one two\nthree"),
        (r"'C:\xE9'", "C:\\xE9"),
    ],
)
def test_escapes(typed, meant):
    assert hooks.Yaml("f", f"a: {typed}\n").read() == {"a": meant}


@pytest.mark.parametrize("typed", [r'"C:\data"', r'"\xZZ"', r'"\UFFFFFFFF"'])
def test_an_unknown_escape_is_refused_with_its_line(typed):
    with pytest.raises(hooks.Problem, match=r"line 2: .* is no escape"):
        hooks.Yaml("f", f"a: 1\nb: {typed}\n").read()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_budget_file_as_windows_saves_it(box, encoding):
    text = SAMPLE.replace("400", "123").replace("11", "9").replace("\n", "\r\n")
    box.commit({".ravenclaude/diff-budget.yaml": text.encode(encoding)})
    box.write("it's #1", "x\n")
    report = json.loads(box.run("budget", "--json").out)
    assert report["limits"] == {"green": {"files": 5, "loc": 123}, "yellow": {"files": 8, "loc": 800}}
    assert report["exempt"] == ["it's #1"]


@pytest.mark.parametrize(
    "text, message",
    [
        ("a: 1\nb:2", "line 2: expected `key: value`, with a space"),
        ("a: 1\n  b: 2", "line 2: this key is indented more"),
        ("a:\n    b: 1\n  c: 2", "line 3: expected `key: value`, indented"),
        ("a: 1\na: 2", "line 2: a is given twice"),
        ("\na: [1, 2\nb: 3", "line 2: a comma or a closing bracket"),
        ("a: 'one\nb: 2", "line 1: a quote is not closed"),
        ('a: "one" two', "line 1: unexpected two"),
        ("a: &x 1", "line 1: anchors"),
        ("a: “x”", "line 1: these are curly quotes"),
        ("a:\n\tb: 1\n  c: 2", "line 3: .*tabs and others with spaces"),
        ("```yaml\na: 1\n```", "line 1: a code fence"),
        ("- a", "expected `key: value`"),
        ("a: " + "[" * 99, "line 1"),
        ("a:\n" + "- " * 99 + "b", "line 2: it is nested more than 20 deep"),
    ],
)
def test_anything_else_is_named_with_its_line(text, message):
    with pytest.raises(hooks.Problem, match=message):
        read(text)


def random_tree(rng, depth):
    if depth and rng.random() < 0.6:
        items = [random_tree(rng, depth - 1) for _ in range(rng.randint(1, 3))]
        return items if rng.random() < 0.5 else {f"key{n}": item for n, item in enumerate(items)}
    return rng.choice([0, 42, -7, True, None, "plain text", "a: b", "#x", "it's", 'q"[', "é, ü", "007 x", "", "a#b"])


def flow(rng, value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {flow(rng, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(flow(rng, item) for item in value) + rng.choice(["]", ", ]"])
    forms = [json.dumps(value)] + ["'" + str(value).replace("'", "''") + "'"] * isinstance(value, str)
    return rng.choice(forms + [value] * (value in ("plain text", "007 x", "a#b")))


def block(rng, value, indent):
    heads = [f"{key}:" for key in value] if isinstance(value, dict) else ["-"] * len(value)
    for head, item in zip(heads, value.values() if isinstance(value, dict) else value):
        comment = rng.choice(["", "", " # note: [x", f"\n{indent}# it's", "\n"])
        if isinstance(item, (dict, list)) and rng.random() < 0.7:
            yield f"{indent}{head}{comment}"
            yield from block(rng, item, indent + " " * rng.randint(1, 4))
        else:
            yield f"{indent}{head} {flow(rng, item)}{comment}"


def test_any_tree_in_any_style_is_read_back():
    rng = random.Random(0)
    for _ in range(1500):
        tree = {"top": random_tree(rng, 4), "next": random_tree(rng, 2)}
        text = "\n".join(block(rng, tree, ""))
        assert read(text) == tree, text
