"""Finding what a failed Edit meant, and the hint when that cannot be done."""

import random

import corpus
import pytest

NOT_FOUND = "String to replace not found in file."
CODE = "def f(a):\n    x = a - 1\n\n    return x\n"
# The file, the Edit's two strings, and the file afterwards. The real client is given these too.
REPAIRS = {
    "spaces for tabs": ("if a:\n\tb()\n", "if a:\n    b()", "if a:\n    c()\n    d()", "if a:\n\tc()\n\td()\n"),
    "escaped line breaks": ("a(1)\n\tb(2)\n", "a(1)\\n\\tb(2)", "a(1)\\n\\tb(3)", "a(1)\n\tb(3)\n"),
    "tabs for spaces": (CODE, "\tx = a - 1", "\tif a:\n\t\tx = 0", CODE.replace("x = a - 1", "if a:\n        x = 0")),
    "an extra indent": (
        CODE,
        "    def f(a):\n        x = a - 1",
        "    def f(b):\n        x = b",
        "def f(b):\n    x = b\n\n    return x\n",
    ),
    "a lost indent": (
        CODE,
        "x = a - 1\n\nreturn x",
        "x = a\n\nif x:\n    return x",
        "def f(a):\n    x = a\n\n    if x:\n        return x\n",
    ),
    "trailing space in the Edit": (CODE, "def f(a):  \n    x", "def f(a):\n    y", CODE.replace("x =", "y =")),
    "trailing space in the file": (
        "a = 1  \nb = 2\t\nc\n",
        "a = 1\nb = 2\nc",
        "a = 1\nb = 2\nd",
        "a = 1  \nb = 2\t\nd\n",
    ),
    "trailing space between changes": ("a1\nb  \nc1\n", "a1\nb\nc1", "a2\nb\nc2", "a2\nb  \nc2\n"),
    "a dropped blank line": (
        CODE,
        "    x = a - 1\n    return x",
        "    x = a - 1\n    return -x",
        CODE.replace("n x", "n -x"),
    ),
    "a dropped blank between changes": (
        CODE,
        "x = a - 1\n    return x",
        "y = a - 1\n    return y",
        CODE.replace("x", "y"),
    ),
    "stray space in mid-line": ("x = 1 # c\n", "x = 1  ", "x = 2", "x = 2 # c\n"),
    "a dash": (CODE, "a – 1", "a + 1", CODE.replace("-", "+")),
    "a no-break space": ("say(a,\xa0b) # c\n", "a, b", "b, a", "say(b, a) # c\n"),
    "NFD in the file": ("x = 'cafe\u0301' + y\n", "'café'", "'thé'", "x = 'thé' + y\n"),
    "a pasted line number": (CODE, "2\t    x = a - 1", "    x = a", CODE.replace(" - 1", "")),
    "pasted numbers on both sides": ("a\nb\na\n", "3\ta", "3\tc\n4\td", "a\nb\nc\nd\n"),
    "mid-line at both ends": (
        "\tf(a,\n\t\tb) # c\n",
        "a,\n        b)",
        "a,\n        b,\n        d)",
        "\tf(a,\n\t\tb,\n\t\td) # c\n",
    ),
    "starting after the indent": (
        "\tif a:\n\t\tb\n",
        "if a:\n        b",
        "if c:\n        b\n    d",
        "\tif c:\n\t\tb\n\td\n",
    ),
    "a deletion": ("a\n\tb\nc\n", "    b\n", "", "a\nc\n"),
    "CRLF and a mark": (
        "\ufeffif a:\r\n\tb\r\n",
        "if a:\n    b\n",
        "if c:\n    b\n    d\n",
        "\ufeffif c:\r\n\tb\r\n\td\r\n",
    ),
    "no final newline": ("a\n\tb", "    b", "    c", "a\n\tc"),
    "a changed line that occurs twice": ("a:\n\tx\nb:\n\tx\n", "b:\n  x", "b:\n  y", "a:\n\tx\nb:\n\ty\n"),
}
REFUSALS = {
    "an escape that may be code": ("a(1)\nb(2)\n", "a(1)\\nb(2)", 'a("\\n")\\nb(2)', "real line breaks"),
    "a new line with the file's indent": (
        "if (a) {\n\tif (b) {\n\t\tfirst();\n\t}\n}\n",
        "if (b) {\n\tfirst();\n}",
        "if (b) {\n\tfirst();\n\t\tsecond();\n}",
        "unclear whether all of its new ones",
    ),
    "a function beside a line at the margin": (
        "def f():\n    if a:\n        b()\n    c()\n\n\nf()\n",
        "if a:\n    b()\nc()\n\n\nf()",
        "if a:\n    b()\nc()\n\n\ndef g():\n    d()\n\n\nf()",
        "indentation",
    ),
    "a function after a return": (
        "def f():\n    if a:\n        b()\n    return c\n",
        "if a:\n    b()\nreturn c",
        "if a:\n    b()\nreturn c\n\n\ndef g():\n    d()",
        "unclear whether all of its new ones",
    ),
    "its new lines at other depths": (
        "\tif ready {\n\t\tstart(engine)\n\t} else if late {\n\t\t\tstop(engine)\n\t\t}\n\t}\n",
        "if ready {\n\tstart(engine)\n} else {\n\tif late {\n\t\tstop(engine)\n\t}\n}",
        "if ready {\n\tstart(engine)\n} else if late {\n\tstop(engine)\n}",
        "different in the file",
    ),
    "a changed value": (CODE, "    x = a - 2", "    x = 0", "the file has '1' and you have '2'"),
    "a longer value": ("\tx = 30\n", "    x = 3", "    x = 4", "the file has '0'"),
    "a changed value in the context": (
        "limit = 60\nfirst_line()\nsecond_line()\nthird_line()\nlast()\n",
        "limit = 30\nfirst_line()\nsecond_line()\nthird_line()\nlast()",
        "limit = 30\nfirst_line()\nsecond_line()\nthird_line()\nend()",
        "the file has '6' and you have '3'",
    ),
    "a changed colour in the context": (
        "\tcolor: #ff0000;\n\tmargin: 0;\n\tpadding: 4px;\n",
        "\tcolor: #00ff00;\n\tmargin: 0;\n\tpadding: 4px;",
        "\tcolor: #00ff00;\n\tmargin: 1;\n\tpadding: 4px;",
        "the file has 'f' and you have '0'",
    ),
    **{
        f"{theirs} in the context": (
            f"server_settings()\n{theirs}\nport = 80\nlast_line()\n",
            f"server_settings()\n{ours}\nport = 80\nlast_line()",
            f"server_settings()\n{ours}\nport = 81\nlast_line()",
            "In line 2",
        )
        for ours, theirs in [("url: http", "url: https"), ("c: #fffaff;", "c: #ffffff;"), ('f("a # 9")', 'f("a # 1")')]
    },
    "a change in mid-line that is there": ("x = f(a,  b) * 2\n", "f(a, b)", "f(a, b) * 2", "already has this change"),
    "a wrapping that is there": ("x = g(f(a,  b))\n", "f(a, b)", "g(f(a, b))", "already has this change"),
    "two places": ("a:\n\tx()\nb:\n\t\tx()\n", "    x()", "    y()", "at lines 2, 4"),
    "a line that is commented out": ("#\tx = 1\n", "    x = 1", "    x = 2", "the file has '#'"),
    "a text that is elsewhere": (CODE, "import os", "import sys", "none of its lines"),
}


def failure(path, old, new, everywhere=False):
    """The event in which the bridge asks about an Edit whose string was not found."""
    arguments = {"file_path": str(path), "old_string": old, "new_string": new, "replace_all": everywhere}
    call = {"tool_name": "Edit", "tool_use_id": "failed", "tool_input": arguments, "error": NOT_FOUND}
    return {"hook_event_name": "BridgeEditFailed", "session_id": "session-1", "cwd": str(path.parent), **call}


def retried(text, reply):
    """What the client makes of a file, given the bridge's answer. None is for no repair."""
    if "retry" not in reply:
        return None
    ending = "\r\n" if "\r\n" in text else "\n"
    old, new = (reply["retry"][key].replace("\n", ending) for key in ("old_string", "new_string"))
    assert text.count(old) == 1
    return text.replace(old, new)


def repaired(box, text, old, new, everywhere=False):
    (reply,) = box.send_all([failure(box.write("f", text), old, new, everywhere)])
    return retried(text, reply)


@pytest.mark.parametrize("name", REPAIRS)
def test_repaired(box, name):
    text, old, new, expected = REPAIRS[name]
    assert old not in text and repaired(box, text, old, new) == expected


@pytest.mark.parametrize("name", REFUSALS)
def test_refused(box, name):
    text, old, new, explanation = REFUSALS[name]
    assert repaired(box, text, old, new) is None
    read(box, "f")
    assert explanation in fail_edit(box, "f", old, new=new)


def test_replace_all_repairs_every_place(box):
    assert repaired(box, "f(a – b)\nx\n  g(a – b)\n", "a - b", "c", True) == "f(c)\nx\n  g(c)\n"


def test_a_damaged_edit_of_a_real_file_gives_what_the_clean_one_would(box):
    rng, cases, payloads = random.Random(3), [], []
    damages = [
        lambda text: text.replace("\n", " \n"),
        lambda text: text.replace("-", "–").replace(", ", ",\xa0"),
        lambda text: "\n".join(line.replace("    ", "\t") for line in text.split("\n")),
    ]
    while len(cases) < 300:
        text = rng.choice(corpus.source_files()[0]).read_text(encoding="utf-8")
        words = [at for at in range(1, len(text)) if text[at - 1] in " \n" and text[at].isalpha()]
        start = rng.randrange(len(words) - 12)
        first, middle, last = words[start], words[start + 4], words[start + 11] + 1
        old, new = text[first:last], text[first:middle] + "CHANGED " + text[middle:last]
        damage = rng.choice(damages)
        inner_spaces = any("    " in line.strip() for line in old.split("\n"))
        if "".join(text.split()).count("".join(old.split())) == 1 and damage(old) not in text and not inner_spaces:
            path = box.write(f"f{len(cases)}", text)
            payloads.append(failure(path, damage(old), damage(new) if damage is damages[2] else new))
            cases.append((text, text.replace(old, new)))
    landed = 0
    for (text, expected), payload, reply in zip(cases, payloads, box.send_all(payloads)):
        result = retried(text, reply)
        assert result in (expected, None), payload
        landed += result == expected
    assert landed >= 294


def fail_edit(box, name, old, error=NOT_FOUND, new="new", **agent):
    call = {"tool_name": "Edit", "tool_use_id": f"failed-{next(box.numbers)}"}
    call["tool_input"] = {"file_path": str(box.project / name), "old_string": old, "new_string": new}
    call["tool_response"] = f"<tool_use_error>{error}</tool_use_error>"
    return box.send("PostToolBatch", tool_calls=[call], **agent).get("additionalContext", "")


def read(box, name, response="1\ttext"):
    call = {"tool_name": "Read", "tool_input": {"file_path": str(box.project / name)}, "tool_response": response}
    box.send("PostToolBatch", tool_calls=[call])


def test_a_hint_quotes_only_what_this_agent_has_seen_and_comes_once(box):
    box.write("a.py", CODE)
    assert fail_edit(box, "a.py", "x = a - 2") == ""
    read(box, "a.py", "PreToolUse:Read hook error: not for you")
    assert fail_edit(box, "a.py", "x = a - 2") == ""
    read(box, "a.py")
    assert fail_edit(box, "a.py", "x = a - 2", agent_id="other") == ""
    assert "     2\t    x = a - 1" in fail_edit(box, "a.py", "x = a - 2")
    assert fail_edit(box, "a.py", "x = a - 2") == ""


def test_a_hint_says_when_the_text_is_an_earlier_version_and_shows_the_present_lines(box):
    box.tool_write("a.py", "import os\n\n" + CODE)
    box.tool_edit("a.py", "    x = a - 1\n", "    y = compute(a)\n    x = y\n")
    box.tool_edit("a.py", "import os\n", "import os\nimport sys\n")
    hint = fail_edit(box, "a.py", "    x = a - 1")
    assert "from an earlier version of the file, before a change by Edit" in hint
    assert hint.endswith("     4\tdef f(a):\n     5\t    y = compute(a)\n     6\t    x = y\n     7\t")


def test_a_hint_lists_rival_places_and_never_quotes_a_secret(box):
    box.tool_write(".env", "A=1\nPASSWORD=hunter2\nA=1\n")
    assert "at lines 1, 3" in fail_edit(box, ".env", "A=1", "Found 2 matches of the string to replace")
    for old in ("PASSWORD=hunter3", "  PASSWORD=hunter2"):
        hint = fail_edit(box, ".env", old)
        assert hint and "hunter" not in hint and "'2'" not in hint


def test_mode_off_gives_no_hint(box):
    box.configure(patch={"mode": "off"})
    box.tool_write("a.py", CODE)
    assert fail_edit(box, "a.py", "x = a - 2") == ""
