"""Each rule of the engine, by a small example."""

import pytest

from agentdoc_hooks import apply_diff, get_tool_description

STRATEGIES = ["new-unified", "multi-search-replace", "unified", "begin-patch"]
FILE = """\
class Client:
    def open(self):
        self.log("starting")
        self.timeout = 30

        # Tell the others.
        self.notify()
        return self.state

    def close(self):
        self.log("stopping")
        self.timeout = 30
        return None
"""
FIRST, SECOND = FILE.replace("30", "60", 1), FILE.replace("30\n        return", "60\n        return")
CHANGE = "-        self.timeout = 30\n+        self.timeout = 60\n"


def block(old, new, head=""):
    return f"<<<<<<< SEARCH\n{head}{old}=======\n{new}>>>>>>> REPLACE\n"


def envelope(body, action="Update File: f"):
    return f"*** Begin Patch\n*** {action}\n{body}*** End Patch\n"


LANDS = {
    "no header at all": (FILE, f'         self.log("starting")\n{CHANGE}', FIRST),
    "an exact number among equals": (FILE, f"@@ -12 +12 @@\n{CHANGE}", SECOND),
    "a named function": (FILE, envelope(f"@@ class Client:\n@@     def close(self):\n{CHANGE}"), SECOND),
    "a function named loosely": (FILE, envelope(f"@@ def open\n{CHANGE}"), FIRST),
    "context without its space": (
        FILE,
        '@@\n        self.log("stopping")\n+        self.flush()\n        self.timeout = 30\n',
        FILE.replace('stopping")\n', 'stopping")\n        self.flush()\n'),
    ),
    "a patch indented as a whole": ("a\nb\n", "1. Do:\n   ```\n   @@\n    a\n   -b\n   +c\n   ```\n", "a\nc\n"),
    "prose and bullets without a fence": ("a\nb\n", "@@\n a\n-b\n+c\n\nThis does the following:\n- one\n", "a\nc\n"),
    "a mail signature": ("a\nb\n", "Subject: x\n---\n@@ -1,2 +1,2 @@\n a\n-b\n+c\n-- \n2.39\n", "a\nc\n"),
    "a second fence without a header": ("a\nb\n", "```\n@@\n-a\n+A\n```\nAnd:\n```\n-b\n+B\n```\n", "A\nB\n"),
    "an option in the closing words": ("a\n", "```diff\n@@\n-a\n+b\n```\n\n--dry-run shows it first.\n", "b\n"),
    "a bullet and an arrow there": ("a\n", "```diff\n@@\n-a\n+b\n```\n+ returns 2\n\n-> done\n", "b\n"),
    "a command after the patch": ("a\n", "```\n@@\n-a\n+b\n```\n```sh\nrun \\\n--verbose\n```\n", "b\n"),
    "counts that are too large": ("a\nb\n", "@@ -1,5 +1,5 @@\n a\n-b\n+c\n", "a\nc\n"),
    "right counts and no last newline": ("a\nb\n", "@@ -1,2 +1,2 @@\n a\n-b\n+c", "a\nc\n"),
    "a mark copied with its line": ("\ufeffa\nb\n", "@@\n+x\n \ufeffa\n b\n", "\ufeffx\na\nb\n"),
    "a mark copied into a search": ("\ufeffa\nb\n", block("\ufeffa\n", "x\n"), "\ufeffx\nb\n"),
    "spaces that open a block of tabs": ("def a():\n\tb\n", "@@\n def a():\n+    c\n", "def a():\n\tc\n\tb\n"),
    "tabs that open a block of spaces": ("a:\n  b\n", "@@\n a:\n+\tc:\n+\t\td\n", "a:\n  c:\n    d\n  b\n"),
    "counts that are too small": ("a\nb\nc\n", "@@ -1 +1 @@\n-a\n+A\nb\n-c\n+C\n", "A\nb\nC\n"),
    "a removed line like a bullet": ("a\n b\nc\n", "@@\n a\n- b\n c\n", "a\nc\n"),
    "removed lines like bullets, after bare context": ("a\nb\n c\n", "@@\n-a\nb\n- c\n", "b\n"),
    "content like a file header": ("-- a\nx\n", "@@ -1 +1 @@\n--- a\n+++ b\n@@ -2 +2 @@\n-x\n+y\n", "++ b\ny\n"),
    "content like a divider": ("T\n=======\na\n", block("T\n=======\na\n", "T\n=======\nb\n"), "T\n=======\nb\n"),
    "a divider only in the new text": ("a\n", block("a\n", "T\n=======\n"), "T\n=======\n"),
    "escaped markers": ("=======\n", block("\\=======\n", "\\>>>>>>> REPLACE\n"), ">>>>>>> REPLACE\n"),
    "a merge conflict": (
        "<<<<<<< HEAD\na\n=======\nb\n>>>>>>> other\n",
        block("<<<<<<< HEAD\na\n=======\nb\n>>>>>>> other\n", "b\n"),
        "b\n",
    ),
    "an empty search at a line": ("a\nb\n", block("", "x\n", ":start_line: 2\n-------\n"), "a\nx\nb\n"),
    "an empty search in an empty file": ("", block("", "x\n"), "x\n"),
    "an insertion by number alone": ("a\r\nb\r\n", "@@ -1,0 +2 @@\n+x\n", "a\r\nx\r\nb\r\n"),
    "creation": ("", "--- /dev/null\n+++ b/f\n@@ -0,0 +1,2 @@\n+a\n+b\n", "a\nb\n"),
    "creation in an envelope": ("", envelope("+a\n\n+b\n", "Add File: f"), "a\n\nb\n"),
    "deletion": ("a\n", "--- a/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n", ""),
    "the end of the file": ("a\nb\na\n", envelope("@@\n-a\n+c\n*** End of File\n"), "a\nb\nc\n"),
    "appending to an unended line": ("a\r\nb", "@@\n b\n+c\n", "a\r\nb\r\nc"),
    "a first hunk without its header": ("a\nb\nc\n", "-a\n+A\n b\n@@\n-c\n+C\n", "A\nb\nC\n"),
    "a rule removed after bare context": ("a\nSome text\n---\n", "@@\n-a\n+A\nSome text\n----\n", "A\nSome text\n"),
    "a row of dashes as content": ("T\n-------\na\n", block("-------\na\n", "~~~\na\n"), "T\n~~~\na\n"),
    "a row of dashes as a separator": ("a\n", block("a\n", "b\n", "-------\n"), "b\n"),
    "lines that end in CR alone": ("a\rb\r", "@@\r a\r-b\r+c\r", "a\rc\r"),
    "replacing an unended line": ("a\nb", block("b\n", "c\n"), "a\nc"),
    "a first line behind a mark": ("\ufeffa\nb\n", "@@\n+x\n a\n b\n", "\ufeffx\na\nb\n"),
    "two spaces for four": ("a:\n    b\n", "@@\n a:\n   b\n+  c:\n+    d\n", "a:\n    b\n    c:\n        d\n"),
    "tabs, dedented": (
        "\t\tif a:\n\t\t\tb\n",
        "@@\n if a:\n-    b\n+    if c:\n+        d\n",
        "\t\tif a:\n\t\t\tif c:\n\t\t\t\td\n",
    ),
    "spacing around an operator": ("x=1\n", "@@\n-x = 1\n+x = 2\n", "x = 2\n"),
    "numbers pasted on both sides": ("a\nb\n", block("1 | a\n2 | b\n", "1 | a\n2 | c\n3 | d\n"), "a\nc\nd\n"),
    "lines that really start with numbers": ("1\ta\n2\tb\n", "@@\n 1\ta\n-2\tb\n+2\tc\n", "1\ta\n2\tc\n"),
    "a jump marked by dots": (
        "first()\na = 1\nsecond()\n" + "x\n" * 9 + "third()\nb = 1\n",
        "@@\n-a = 1\n+a = 2\n second()\n ...\n third()\n-b = 1\n+b = 2\n",
        "first()\na = 2\nsecond()\n" + "x\n" * 9 + "third()\nb = 2\n",
    ),
}


@pytest.mark.parametrize("name", LANDS)
def test_lands(name):
    original, diff, expected = LANDS[name]
    result = apply_diff(original, diff)
    assert (result.error, result.content, result.success) == (None, expected, True)


REFUSED = {
    "equal places": (FILE, f"@@\n{CHANGE}", "ambiguous"),
    "equal places and a near number": (FILE, f"@@ -11 +11 @@\n{CHANGE}", "ambiguous"),
    "a number that an earlier hunk discredits": (
        FILE,
        f"@@ -5 +5 @@\n-class Client:\n+class C:\n@@ -12 +12 @@\n{CHANGE}",
        "ambiguous",
    ),
    "another value": (FILE, "@@\n-        self.timeout = 31\n+        pass\n", "removed-line-differs"),
    "another string": ('sep = " "\n', '@@\n-sep = ""\n+sep = ","\n', "removed-line-differs"),
    "another function": (FILE, f'@@\n     def opens(self):\n         self.log("starting")\n{CHANGE}', "scope-differs"),
    "a function that is not there": (FILE, envelope(f"@@ def reopen(self):\n{CHANGE}"), "not-found"),
    "another section": (
        "[test]\nhost = localhost\nport = 8080\nuser = admin\n",
        "@@\n [production]\n host = localhost\n-port = 8080\n+port = 80\n user = admin\n",
        "scope-differs",
    ),
    "applied, with a twin left": (FIRST, f"@@ -4 +4 @@\n{CHANGE}", "ambiguous"),
    "an applied append": ("a\nb\n", "@@ -1 +1,2 @@\n a\n+b\n", "already-applied"),
    "an applied prepend": ("x\na\n", "@@ -1 +1,2 @@\n+x\n a\n", "already-applied"),
    "an applied indent": ("    a\n", "@@\n-a\n+    a\n", "already-applied"),
    "an applied removal of a blank": ("first()\n\nsecond()\n", "@@\n first()\n \n-\n second()\n", "already-applied"),
    "an unseen comment in a removal": (
        FILE,
        '@@\n         self.log("starting")\n-        self.timeout = 30\n-\n-        self.notify()\n',
        "unseen-lines",
    ),
    "parted neighbours": (FILE, "@@\n         return self.state\n+    x = 1\n     def close(self):\n", "unseen-lines"),
    "flattened indentation": (FILE, '@@\n def open(self):\n-self.log("starting")\n+pass\n', "indentation"),
    "overlap": ("a\nb\nc\n", block("a\nb\n", "x\n") + block("b\nc\n", "y\n"), "overlap"),
    "an empty search": ("a\n", block("", "x\n"), "no-context"),
    "creating what exists": ("a\n", envelope("+b\n", "Add File: f"), "exists"),
    "deleting more than is listed": ("a\nb\n", "--- a/f\n+++ /dev/null\n@@ -1 +0,0 @@\n-a\n", "not-empty"),
    "a block cut short": ("a\n", block("a\n", "b\n")[:-16], "malformed"),
    "an envelope cut short": ("a\n", envelope("-a\n+b\n")[:-14], "malformed"),
    "a block at another indentation": ("a\nb\n", block("a\n", "A\n") + "  <<<<<<< SEARCH\n  b\n", "malformed"),
    "a hunk at another indentation": ("a\nb\n", "```\n@@\n-a\n+A\n```\n1. And:\n  @@\n  -b\n", "malformed"),
    "two forms": ("a\nb\n", block("a\n", "A\n") + "@@\n-b\n+B\n", "malformed"),
    "a hunk after the envelope": ("a\nb\n", envelope("-a\n+A\n") + "-b\n+B\n", "malformed"),
    "a fence without its tag": ("", "@@ -0,0 +1,4 @@\n+a\n```\ncode\n```\n", "malformed"),
    "a second divider": ("a=1\n", block("a=1\n", "a=2\n=======\n"), "malformed"),
    "a line number in the replacement": ("a\n", block("a\n", ":start_line:1\n-------\nb\n"), "malformed"),
    "another C function": (
        "int read_user(void)\n{\n    lock(&mutex);\n    count += 1;\n    unlock(&mutex);\n",
        "@@\n int read_team(void)\n {\n     lock(&mutex);\n-    count += 1;\n     unlock(&mutex);\n",
        "scope-differs",
    ),
    "a header that names another function": (SECOND, f"@@ -9 +9 @@ def close(self):\n{CHANGE}", "scope-differs"),
    "applied, with a twin at another indent": ("  x = 5\n    x = 3\n", "@@\n-  x = 3\n+  x = 5\n", "ambiguous"),
    "one of several like blocks, told apart by a line that differs": (
        "".join(f"open_the_door()\nwalk_right_in()\nsit_down({n})\n" for n in ("a", "b, c, d, e"))
        + "walk_right_in()\n",
        "@@\n-open_the_door()\n+knock()\n walk_right_in()\n sit_down(z)\n open_the_door()\n walk_right_in()\n",
        "context-differs",
    ),
    "new lines that may go on either side of an unseen comment": (
        FILE,
        block(
            "self.timeout = 30\n\nself.notify()\nreturn self.state\n",
            "self.timeout = 30\n\nself.notify(1)\nf()\nreturn self.state\n",
        ),
        "unseen-lines",
    ),
    "a patch cut in mid-line": ("f:\n  return 1\nx\n", "@@ -1,3 +1,4 @@\n f:\n-  return 1\n+  ret", "malformed"),
    "a new file cut in mid-line": ("", "--- /dev/null\n+++ f\n@@ -0,0 +1,40 @@\n+one\n+tw", "malformed"),
    "a binary file after a hunk": ("a\n", "@@ -1 +1 @@\n-a\n+b\nBinary files a/i and b/i differ\n", "binary"),
    "spacing in backticks": ("m = `a, b`\n", "@@\n-m = `a,b`\n+m = 1\n", "removed-line-differs"),
    "spacing in a long string": (f'"{"x" * 300}, b"\n', f'@@\n-"{"x" * 300},b"\n+1\n', "removed-line-differs"),
    "a changed value at its number, with a twin left": (
        "connect()\nretries = 5\ndisconnect()\n\nconnect()\nretries = 3\ndisconnect()\n",
        "@@ -1,3 +1,3 @@\n connect()\n-retries = 3\n+retries = 4\n disconnect()\n",
        "ambiguous",
    ),
    "no patch": ("a\n", "I could not find it.", "malformed"),
    "two files": ("a\n", "--- f\n+++ f\n@@\n-a\n+b\n--- g\n+++ g\n@@\n-a\n+b\n", "several-files"),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.parametrize("threshold", [0.95, 0])
def test_refused_at_any_threshold(name, threshold):
    original, diff, code = REFUSED[name]
    result = apply_diff(original, diff, threshold=threshold)
    assert (result.success, result.content, result.details.get("code")) == (False, None, code), result.error


@pytest.mark.parametrize("head", ["API(Object *) {}(", "Object *{}(", "static int {}(", "public Text {}(int size,"])
def test_a_hunk_at_one_declaration_never_lands_at_another(head):
    above, below = ["/* Raises an error if there is no codec.", " */"], ["    first_argument,", "    second_argument)"]
    original = "".join(f"{line}\n" for line in [*above, "OLD_ATTRIBUTE", head.format("encode"), *below])

    def patched(name):
        rows = [
            *(f" {line}" for line in above),
            "-OLD_ATTRIBUTE",
            *(f" {line}" for line in [head.format(name), *below]),
        ]
        return apply_diff(original, "@@ ... @@\n" + "".join(f"{row}\n" for row in rows)).content

    assert patched("encode") == original.replace("OLD_ATTRIBUTE\n", "")
    assert patched("decode") is None


def test_a_new_condition_is_never_put_deeper_than_the_one_after_it():
    original = "    def f():\n        if (\n            first\n            and last\n        ):\n            go()\n"
    diff = "@@ ... @@\n     if (\n         first\n+            and new\n         and last\n     ):\n"
    assert apply_diff(original, diff).content is None
    assert "\n            and new\n" in apply_diff(original, diff.replace("+    ", "+")).content


def test_details_say_how_each_hunk_matched():
    diff = "@@\n-class Client:\n+class C:\n@@\n self.notfy()\n-return self.state\n+return 1\n@@\n-return None\n+pass\n"
    hunks = apply_diff(FILE, diff).details["hunks"]
    assert [(hunk["line"], hunk["match"]) for hunk in hunks] == [(1, "exact"), (7, "anchored"), (13, "normalised")]
    assert 1 == hunks[0]["confidence"] > hunks[2]["confidence"] > hunks[1]["confidence"] >= 0.95
    refusal = apply_diff(FILE, diff, threshold=1)
    assert (refusal.details["code"], refusal.details["hunk"]) == ("low-confidence", 2) and "1 needed" in refusal.error


def test_a_refusal_shows_the_closest_lines_and_the_character():
    result = apply_diff(
        FILE.replace("notify", "noti\u200dfy"), "@@\n-        self.notify()\n         return self.state\n"
    )
    assert "Hunk 1 of 1" in result.error and "     8\t        return self.state" in result.error
    assert "In line 7, at column 18 the file has U+200D and you have 'f'." in result.error
    assert apply_diff(FILE, f"@@\n{CHANGE}").details["rivals"] == [4, 12]


@pytest.mark.parametrize(
    "lines, expected", [((5, None), SECOND), ((None, 11), FIRST), ((4, None), FIRST), ((5, 9), None), ((4, 13), None)]
)
def test_a_range_narrows_the_search(lines, expected):
    assert apply_diff(FILE, f"@@\n{CHANGE}", start_line=lines[0], end_line=lines[1]).content == expected


@pytest.mark.parametrize(
    "header, space, lands",
    [("-4 +4", "", True), ("-5 +5", "", False), ("-4,2 +4", "", False), ("...", "", False), ("-4 +4", " ", False)],
)
def test_the_strict_strategy(header, space, lands):
    diff = f"@@ {header} @@\n" + CHANGE.replace("30", "30" + space)
    assert apply_diff(FILE, diff, strategy="unified").content == (FIRST if lands else None)


@pytest.mark.parametrize(
    "arguments", [{"strategy": "x"}, {"threshold": float("nan")}, {"start_line": 3, "end_line": 2}]
)
def test_a_bad_argument_is_a_result_too(arguments):
    assert apply_diff(FILE, f"@@\n{CHANGE}", **arguments).details == {"code": "bad-argument"}


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_description_holds_an_example_that_works(strategy):
    original = "def connect(host):\n    timeout = 30\n    return dial(host, timeout)\n"
    result = apply_diff(original, get_tool_description(strategy), strategy=strategy)
    assert result.content == original.replace("30", "60")


@pytest.mark.parametrize(
    "added, expected",
    [
        ("def b():\n    two()\n\n", "def a():\n    one()\n\ndef b():\n    two()\n\ndef c():\n"),
        ("\ndef b():\n    two()\n", "def a():\n    one()\n\ndef b():\n    two()\n\ndef c():\n"),
        ("    two()\n", "def a():\n    one()\n    two()\n\ndef c():\n"),
        ("@cached\n", None),
        ("    two()\n\n", None),
        ("\nB = 2\n\n", None),
    ],
)
def test_an_insertion_at_a_dropped_blank_line_lands_only_where_its_shape_tells_the_side(added, expected):
    body = "".join(f"+{line}" for line in added.splitlines(True))
    for diff in (
        f"@@\n def a():\n     one()\n{body} def c():\n",
        block("def a():\n    one()\ndef c():\n", f"def a():\n    one()\n{added}def c():\n"),
    ):
        assert apply_diff("def a():\n    one()\n\ndef c():\n", diff).content == expected
        assert not expected or not apply_diff(expected, diff).success


def test_many_drifted_hunks_under_one_long_class_all_land():
    lines = ["class Api:\n", *(f"    field_{number} = {number}\n" for number in range(10_000))]
    hunks = [f"@@ -{at + 1} +{at + 1} @@ class Api:\n-{lines[at]}+    new = {at}\n" for at in range(5, 10_000, 20)]
    assert apply_diff("".join(["import os\n", *lines]), "".join(hunks)).content.count("new = ") == len(hunks)
