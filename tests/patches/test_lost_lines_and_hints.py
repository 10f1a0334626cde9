"""No line of a patch is dropped in silence, and a refusal says enough for one more try."""

import random

import pytest
from client import edit

import agentdoc_hooks as hooks

FARE = "def fare(legs):\n    cost = sum(legs)\n    return cost\n"
HEAD = " def fare(legs):\n-    cost = sum(legs)\n+    cost = sum(leg for leg in legs if leg is not None and\n"
PAGE = (
    "function Shelf() {\n\treturn (\n\t\t<main>\n\t\t\t<section>\n\t\t\t\t<Heading />\n\t\t\t</section>\n\t\t</main>\n"
)


@pytest.mark.parametrize(
    "diff",
    [
        f"@@ -1,3 +1,3 @@\n{HEAD}leg > 0)\n     return cost\n",
        f"@@ ... @@\n{HEAD} leg > 0)\n     return cost\n",
        f"@@ -1,2 +1,2 @@\n{HEAD}leg > 0)\n",
        f"```diff\n@@\n{HEAD}leg > 0)\n```\n",
        f"*** Begin Patch\n*** Update File: f\n@@\n{HEAD}leg > 0)\n     return cost\n*** End Patch\n",
    ],
)
def test_the_wrapped_tail_of_an_added_line_is_not_dropped(diff):
    assert not hooks.apply_diff(FARE, diff).success


@pytest.mark.parametrize("seed", range(5))
def test_a_patch_that_is_wrapped_anywhere_lands_whole_or_not_at_all(seed):
    chance = random.Random(seed)
    old = [f"value_{number} = compute({number}, more={number * 7})" for number in range(12)]
    for _ in range(100):
        at = chance.randrange(len(old))
        new = "changed = first_part(of, the, line) + second_part(of, it)"
        cut = chance.randrange(1, len(new))
        above, below = (chance.randrange(4) for _ in range(2))
        lines = [*(" " + line for line in old[:at][3 - above :][-3:]), "-" + old[at], f"+{new[:cut]}\n{new[cut:]}"]
        lines += [" " + line for line in old[at + 1 : at + 1 + below]]
        result = hooks.apply_diff("\n".join(old) + "\n", "\n".join(["@@ ... @@", *lines, ""]))
        assert not result.success or new[cut] == "+" or new in result.content, lines


@pytest.mark.parametrize("afterword", ["That should do it.\n", "\nanything at all\n", "EOF\n", "     return cost\n"])
def test_what_is_plainly_no_tail_is_passed_over(afterword):
    assert hooks.apply_diff(FARE, "@@\n-    cost = sum(legs)\n+    cost = 0\n" + afterword).success


@pytest.mark.parametrize("ending", ["\n", " \n", "\r\n"])
def test_a_diff_in_colour_lands(box, ending):
    box.commit({"f": FARE.replace("\n", ending)})
    new = FARE.replace("sum(legs)", "0").replace("\n", ending)
    box.write("f", new)
    diff = box.git("diff", "--color=always")
    assert "\x1b" in diff and hooks.apply_diff(FARE.replace("\n", ending), diff).content == new


def test_colours_within_a_line_are_refused_as_such():
    assert "colour" in hooks.apply_diff("a\n", "\x1b[36m@@\x1b[m\n-a\n+b\x1b[1mc\x1b[md\n").error


@pytest.mark.parametrize("start", ["<Pager", "<Pager page={page}", "{more && <Pager"])
def test_a_tag_over_several_lines_in_an_edit_that_is_one_tab_short(start):
    old = "\t\t<section>\n\t\t\t<Heading />\n\t\t</section>"
    added = f"\t\t\t{start}\n\t\t\t\tsize={{20}}\n\t\t\t/>\n"
    repair = hooks.repair_edit(PAGE, old, old.replace("\t\t</", added + "\t\t</"))
    assert "".join("\t" + line for line in added.splitlines(True)) in PAGE.replace(repair.old, repair.new)


def test_a_begin_patch_is_refused_for_the_hunk_that_codex_fails_on():
    text = "def north():\n    load()\n    check()\n\ndef south():\n    load()\n    check()\n\nflush(True)\n"
    hunks = "@@\n     load()\n+    warm()\n     check()\n@@\n-flush(False)\n+flush(None)\n"
    details = hooks.apply_diff(text, f"*** Begin Patch\n*** Update File: f\n{hunks}*** End Patch\n").details
    assert details["hunk"] == 2 and details["code"] != "ambiguous"


@pytest.mark.parametrize(
    "old, new, words",
    [
        ("\t\t<section>\n\t\t\t<Heading />", "\t\t<section>\n\t\t\t<Heading />\n\t\t\t\t\t<Other />", "one tab short"),
        ("\t\t<section>\n\t\t\t<Heading big />", "", "one tab short"),
        ("<Heding size='1' />", "", "     5\t\t\t\t\t<Heading />"),
        ("section>", "div>", "     6\t\t\t\t</section>"),
    ],
)
def test_a_hint_says_the_difference_in_words_and_quotes_the_file(box, old, new, words):
    path = box.write("page.jsx", PAGE)
    box.tool_write("page.jsx", PAGE)
    call = box.begin("Edit", edit(path, old, new)["input"])
    assert words in call.batch("<tool_use_error>String to replace not found in file.")["additionalContext"]
