"""The ways in which real models' patches go wrong: each is landed rightly, or refused with a true reason."""

import pytest
from test_patch_rules import block, envelope

from agentdoc_hooks import apply_diff

SAVE = "function save(doc) {\n  check(doc);\n  store(doc);\n  done();\n}\n"
AUDITED = SAVE.replace("  store", "  audit(doc);\n  store")
BIRDS = "class Cat:\n    def legs(self):\n        return 4\n\nclass Hen:\n    def legs(self):\n        return 4\n"
PICK = "def pick(t):\n    if t.opens:\n        if t.named:\n            x = fields()\n    return x\n"
JOB = "{}:\n  image: python-slim\n  script:\n    - pip install .\n    - {}\n    - upload report\n  retry: 1\n"

LANDS = {
    "wrapper tags after overstated counts": (
        "a\nb\n",
        "<apply_diff>\n<path>f</path>\n<diff>\n--- f\n+++ f\n@@ -1,4 +1,4 @@\n-a\n+c\n b\n</diff>\n</apply_diff>\n",
        "c\nb\n",
    ),
    "a closing tag that is context": ("<p>\na\n</p>\n", "@@ -1,3 +1,3 @@\n<p>\n-a\n+b\n</p>\n", "<p>\nb\n</p>\n"),
    "a space after plus and minus": (
        SAVE,
        "@@ ... @@\n   check(doc);\n-   store(doc);\n+   audit(doc);\n+   store(doc);\n   done();\n }\n",
        AUDITED,
    ),
    "the same at the margin": ("a\nb\nc\n", "@@\n a\n- b\n+ B\n c\n", "a\nB\nc\n"),
    "escaped fences and uneven indents": (
        "def total(items):\n    n = 0\n    for i in items:\n        n += i\n",
        "\\`\\`\\`diff\n@@ ... @@\n    def total(items):\n-      n = 0\n-      for i in items:\n-          n += i\n"
        "+      return sum(items)\n\\`\\`\\`\n",
        "def total(items):\n    return sum(items)\n",
    ),
    "a stray indent": (
        PICK,
        block(*(f"        if t.opens:\n        if t.named:\n            x = {call}\n" for call in ("fields()", "f()"))),
        PICK.replace("fields", "f"),
    ),
    "a lost indent and a new block": (
        "if a:\n    b()\n",
        block("b()\n", "if c:\n    b()\n"),
        "if a:\n    if c:\n        b()\n",
    ),
    "a class without its colon": (
        BIRDS,
        envelope("@@ class Hen\n@@     def legs(self):\n-        return 4\n+        return 2\n"),
        BIRDS[:-2] + "2\n",
    ),
    "an addition after its anchor": (
        "import os\nmain()\n",
        envelope("@@ import os\n+import re\n"),
        "import os\nimport re\nmain()\n",
    ),
    "an addition after a class": (
        BIRDS,
        envelope("@@ class Hen\n+    wings = 2\n"),
        BIRDS.replace("Hen:\n", "Hen:\n    wings = 2\n"),
    ),
    "an indented header": ("a\n", "*** Begin Patch\n  *** Update File: f\n@@\n-a\n+b\n *** End Patch\n", "b\n"),
    "an indented opening": ("x\na\n", " *** Begin Patch\n***Update  File :f\n@@\n x\n-a\n+b\n*** End Patch", "x\nb\n"),
    "a marker as context": (
        "a\n*** Delete File: g\n",
        envelope("@@\n-a\n+b\n *** Delete File: g\n"),
        "b\n*** Delete File: g\n",
    ),
    "a blank line opening the search": ("a = 1\nb = 2\n", block("\na = 1\n", "a = 5\n"), "a = 5\nb = 2\n"),
    "one of two adjacent equals": ("f(\n  q,\n  q,\n)\n", block("  q,\n", ""), "f(\n  q,\n)\n"),
    "an escape for its character": (
        's = "\\u00fc"\nn = 1\n',
        '@@\n s = "ü"\n-n = 1\n+n = 2\n',
        's = "\\u00fc"\nn = 2\n',
    ),
    "a character for its escape": (
        's = "😀"\nn = 1\n',
        '@@\n s = "\\ud83d\\ude00"\n-n = 1\n+n = 2\n',
        's = "😀"\nn = 2\n',
    ),
    "spacing that is only style": ("f(a,b+1)\n", "@@\n-f(a, b + 1)\n+g()\n", "g()\n"),
}

REFUSED = {
    "a dedent that is in place": (
        "class A:\n    def f(self):\n\n        return 1\n",
        block("        def f(self):\n            return 1\n", "    def f(self):\n        return 1\n"),
        "already-applied",
    ),
    "the same with another change": (
        "class A:\n    def f(self):\n        return 1\n",
        block("        def f(self):\n            return 1\n", "    def f(self):\n        return 2\n"),
        "indentation",
    ),
    "the same under its class": (
        "class A:\n    x = 1\n    y = 2\n",
        block("class A:\n        x = 1\n        y = 2\n", "class A:\n    x = 1\n    y = 3\n"),
        "indentation",
    ),
    "an insertion beside a stray indent": (
        PICK,
        "@@\n def pick(t):\n     if t.opens:\n           if t.named:\n+          log()\n             x = fields()\n",
        "indentation",
    ),
    "a new line that the file has among the context": (
        "start_the_job()\nimport json\nload_the_rest()\nfinish(1)\nclose_the_job()\n",
        "@@\n start_the_job()\n load_the_rest()\n-finish(1)\n+import json\n+finish(2)\n close_the_job()\n",
        "unseen-lines",
    ),
    "new lines that run on into the file's": (
        "a = 1\nreport(a, verbose=True)\n",
        block("a = 1\n", "a = 2\nreport(a, verbose=True)\n"),
        "unseen-lines",
    ),
    "a sibling job while the target has drifted": (
        JOB.format("lint", "run linters") + JOB.format("test", "run all tests").replace("retry: 1", "retry: 2"),
        "@@\n     - run all tests\n     - upload report\n-  retry: 1\n+  retry: 3\n",
        "removed-line-differs",
    ),
    "the last of several call sites": (
        "if x:\n    fetch(x, strict=True)\nfetch(x, strict=False)\n",
        block("    fetch(x, strict=False)\n", "    fetch(x, strict=True)\n"),
        "ambiguous",
    ),
    "spacing that changes meaning": ('rm -r "$D"/x\n', '@@\n-rm -r "$D" /x\n+true\n', "removed-line-differs"),
    "an escape in a removed line": ('s = "\\u00fc"\n', '@@\n-s = "ü"\n+s = ""\n', "not-found"),
    "an addition that would end its anchor's block": (BIRDS, envelope("@@ class Hen:\n+x = 1\n"), "no-context"),
    "an addition after one of two anchors": (BIRDS, envelope("@@ def legs(self):\n+        pass\n"), "ambiguous"),
    "an addition that is after its anchor already": ("a()\nb()\n", envelope("@@ a()\n+b()\n"), "already-applied"),
    "one of two equals that are apart": ("q\nx\nq\n", block("q\n", ""), "ambiguous"),
}


@pytest.mark.parametrize("name", LANDS)
def test_lands(name):
    original, diff, expected = LANDS[name]
    result = apply_diff(original, diff)
    assert result.content == expected, result.error


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    original, diff, code = REFUSED[name]
    result = apply_diff(original, diff)
    assert (result.content, result.details.get("code")) == (None, code), result.error


@pytest.mark.parametrize("zone", ["UTC0", "EST5", "IST-5:30"])
def test_what_diff_ruN_deletes_and_creates(box, zone):
    box.fill({"../a/gone": "x\n", "../a/emptied": "x\n", "../b/emptied": "", "../b/new": "y\n"})
    box.fill({"gone": "x\n", "emptied": "x\n"})
    box.run("apply", stdin=box.spawn(["diff", "-ruN", "a", "b"], cwd=box.root, env={"TZ": zone}).stdout)
    assert {name: data for name, (data, _) in box.tree().items()} == {"emptied": b"", "new": b"y\n"}
