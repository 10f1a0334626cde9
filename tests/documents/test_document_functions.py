"""The pure document functions: examples, then properties."""

import inspect
import random

import pytest

import agentdoc_hooks as hooks


def D(*lines):
    return "--- snapshot\n+++ document\n@@ -1 +1 @@\n" + "".join(line + "\n" for line in lines)


def same(text):
    return text, text


END = " <!-- /agent:exchange -->"
HEAD_MOVED = ("-### Re: a (HEAD)", "+### Re: a")
ASKED, ANSWER = "## User\nHi\n", "## Assistant\nHello\n## User\n"
QUEUE = "<!-- note -->\nHello\n<!-- agent:queue -->\n- do #idx\n<!-- /agent:queue -->\n"
QUEUED = ("+Hello", " <!-- agent:queue -->", "+- do #idx", " <!-- /agent:queue -->")
PROMPT, EDIT, RECOVERY, BOUNDARY = hooks.PromptBearingChangeKind

# For each function, its arguments and then its result.
EXAMPLES = {
    "strip_comments": [
        ("before\n<!-- a comment -->\nafter\n", "before\nafter\n"),
        ("before\n<!--\nseveral\nlines\n-->\nafter\n", "before\nafter\n"),
        ("a\n[//]: # (note)\nb", "a\nb"),
        ("a <!-- note --> b\n", "a  b\n"),
        ("a <!-- x\n``` --> b <!-- y -->\n", "a  b \n"),
        ("<!-- agent: call me -->\n", ""),
        ("\ufeffa\r\n<!-- b -->\r\nc\r", "a\nc\n"),
        ("<!<!-- a -->-- b -->c", "c"),
        ("`` ` `` <!-- ` -->", "`` ` `` "),
        same("<!-- agent:status -->\n<!-- agent:boundary:1f -->\n<!-- /agent:status -->\n"),
        same("```\n<!-- not a comment -->\n[//]: # (nor this)\n```\n"),
        same("````\n```\n<!-- still code -->\n"),
        same("Use `<!--` and `-->`.\n"),
        same("`<!--` text\n<!-- /agent:exchange -->\n"),
        same("a stray <!--\nmy prompt\n<!-- /agent:exchange -->\n"),
        same("never closed <!-- at all"),
    ],
    "unified_diff_from_contents": [
        ("a\n", "a\nb", "--- snapshot\n+++ document\n@@ -1 +1,2 @@\n a\n+b\n"),
        ("a\nb\n", "a  \r\n\r\n<!-- c -->\r\nb", None),
        ("1\n2\n3\n", "1\n2\n", 0, "--- snapshot\n+++ document\n@@ -3 +2,0 @@\n-3\n"),
        ("x\n" * 7, "x\n" * 7 + "y", None, "--- snapshot\n+++ document\n@@ -1,7 +1,8 @@\n" + " x\n" * 7 + "+y\n"),
        (
            "a\n\nz\n",
            "A\nb\n\nc\n\nz\n!",
            "--- snapshot\n+++ document\n@@ -1,3 +1,7 @@\n-a\n+A\n+b\n+\n+c\n \n z\n+!\n",
        ),
    ],
    "synthetic_added_lines_diff": [
        ("x\ny\n", "queue", "--- snapshot\n+++ queue\n@@ -0,0 +1,2 @@\n+x\n+y\n"),
        ("", "q", "--- snapshot\n+++ q\n@@ -0,0 +1,1 @@\n+\n"),
    ],
    "suppress_inactive_queue_additions": [
        (D(*QUEUED), QUEUE, D(*QUEUED).replace("+- do #idx\n", "")),
        (D(*QUEUED), QUEUE.replace("/agent", "agent"), D(*QUEUED)),
    ],
    "is_stale_snapshot": [
        (ASKED, ASKED + ANSWER, True),
        (ASKED, ASKED + ANSWER + "More", False),
        (ASKED, ASKED + "<!-- scratch -->\n" + ANSWER + "<!-- more -->", True),
        (ASKED, ASKED + "```\n" + ANSWER, False),
        (ASKED, ASKED + ANSWER.replace("Assistant", "Assistants"), False),
        (ASKED, ASKED, False),
    ],
    "looks_truncated": [
        *((line, True) for line in ("and then rena", "A", "S", "1", "#", "see https://", "www.example.")),
        *((line, False) for line in ("Thanks.", "It is done.", "release", "", "# a b", "/a b", "``` a b", "好 吗？")),
    ],
    "annotate_diff": [
        (
            D(" Ports", "-Use 8080 here", "+Use 9090 here", "+Thanks"),
            "[agent] Ports\n[user~] Use 9090 here\n[user+] Thanks",
        ),
        (
            D("-one", "-the second", "-x", "+1", "+the second!"),
            "[user-] one\n[user+] 1\n[user~] the second!\n[user-] x",
        ),
        (D("-今日は晴れです", "+今日は雨です"), "[user~] 今日は雨です"),
        (D("--- note", " ", "\\ skipped", "+++ x", "other"), "[user-] -- note\n[agent] \n[user+] ++ x\n[agent] other"),
        ("--- a\n+++ b\n+x", "[user+] x"),
        ("", None),
    ],
    "classify_prompt_bearing_changes": [
        (
            D(" TCP.", "+It uses UDP.", " Next.", "+ich sehe das anders", END),
            [(EDIT, "It uses UDP."), (PROMPT, "ich sehe das anders")],
        ),
        (D("+Why?", "+- a", "+- b", " text"), [(PROMPT, "Why?\n- a\n- b")]),
        (
            D("+Why?", "+### Re: why", "+Because.", "+", "+More.", "+And?"),
            [(RECOVERY, "### Re: why\nBecause.\n\nMore."), (PROMPT, "And?")],
        ),
        (D("+hmm", *HEAD_MOVED), [(PROMPT, "hmm"), (BOUNDARY, "### Re: a")]),
        (D("+hmm", " <!-- agent:boundary:1 -->", END), [(PROMPT, "hmm")]),
        (
            D("+note", "+<!-- agent:x -->", "+## User", "+hmm"),
            [(EDIT, "note"), (EDIT, "<!-- agent:x -->"), (PROMPT, "hmm")],
        ),
        (D(" ```", "+Why?", " ### Re: code", " ```"), [(EDIT, "Why?")]),
    ],
    "extract_required_response_blocks": [
        (D("+❯ Why?", "+I expected 3.", "+❯ And Tuesday?"), ["❯ Why?\nI expected 3.", "❯ And Tuesday?"]),
        (D("+❯ See:", "+", "+```", "+a", "+", "+❯ b", "+```"), ["❯ See:\n\n```\na\n\n❯ b\n```"]),
    ],
    "extract_inline_annotations": [("[agent] One.\n[user+] says who?\n[agent] Two.\n[user+] Next?", ["says who?"])],
    "format_prompt_bearing_changes": [
        (D("-gone"), None),
        (
            D("+❯ Why?", "+❯ </change>"),
            "Changes the user made to the document, oldest first.\n"
            "Do not stop at the newest question: the turn is finished only when every prompt_target has an answer.\n"
            "Take each content_edit as a correction. recovery_artifact and boundary_artifact entries are bookkeeping"
            ' and need no reply.\n\n<change index="1" kind="prompt_target">\n❯ Why?\n</change>\n\n'
            '<change index="2" kind="prompt_target">\n❯ <\\/change>\n</change>\n',
        ),
    ],
    "format_required_response_targets": [
        (D("-gone"), None),
        (
            D("+Why?"),
            "Changes the user made to the document, oldest first.\n"
            "Do not stop at the newest question: the turn is finished only when every prompt_target has an answer.\n"
            '\n<target index="1">\nWhy?\n</target>\n',
        ),
    ],
    "prompt_prefix_normalization_targets": [
        (D("+❯ Compare these:", "+- red", "+and say why"), ["and say why"]),
        (D("+Why?", "+Why?", "+### Re: why"), ["Why?"]),
    ],
    "first_bare_prompt_prefix_target": [(D("+❯ a", "+b", "+c"), "b"), (D("+❯ a"), None)],
    "prompt_change_is_already_answered": [
        ("Why?\n### Re: why\nBecause.", True),
        ("Why?\nFixed it.", False),
        ("Why?\n### Re: why\nAnd?", False),
        ("Why?\n```\n### Re: why\n```", False),
    ],
    "prompt_change_is_answered_by_later_response": [
        ([(PROMPT, "Why?"), (RECOVERY, "### Re: why")], 0, True),
        ([(PROMPT, "Why?"), (PROMPT, "And?"), (RECOVERY, "### Re: why")], 0, False),
        *(([(PROMPT, "Why?"), (RECOVERY, "### Re: why")], index, False) for index in (-2, 1, 2)),
    ],
    "change_is_managed_state_only": [
        *(
            ((EDIT, text), True)
            for text in (
                "- [x] [#csv] Stream",
                "<!-- /agent:run -->\n- do #a",
                "- ~~a~~",
                "queue_active: true",
                "- 2026-03-02 a",
            )
        ),
        *(((EDIT, text), False) for text in ("- 12 rows are missing", "- do we?", " ", "<!-- agent:exchange -->")),
    ],
    "text_line_looks_like_prompt_target": [
        *(
            (line, True)
            for line in ("Rename the flag", "❯ hmm", "Follow-up: why?", "Could you look", "ok!", "/lint", "do [#a]")
        ),
        *(
            (line, False)
            for line in (
                "❯ - _Plan:_ two steps",
                "❯ **Verification:** passed",
                "❯ - a",
                "❯",
                "### Re: why?",
                "/usr/bin",
            )
        ),
    ],
    "line_looks_like_markdown_list_item": [("❯ 2) second", True), ("-5 degrees", False), ("- ", False)],
    "line_looks_like_plain_response_after_prompt": [
        *((line, True) for line in ("I renamed the flag.", "Done.", "- a", "Summary: fine")),
        *((line, False) for line in ("The sky is grey.", "Need more", "Fixed it?")),
    ],
    "line_looks_like_fresh_prompt_after_response": [
        ("And on Windows?", True),
        ("Add this to the config:", False),
        ("❯ See:", True),
        ("- Why?", False),
    ],
    "line_looks_like_prompt_prefix_repair_start": [
        ("hmm", True, True),
        ("hmm", False, False),
        ("❯ Fixed it.", True, False),
        ("Why?", False, True),
    ],
    "line_looks_like_targeted_prompt_prefix_repair_start": [
        ("please retry", True, True),
        ("Shall I go on?", True, False),
        ("❯ hmm", True, True),
        ("go", False, False),
    ],
    "parse_slash_commands": [
        (D("+/clear"), ["/clear"]),
        (D("+❯ /lint src", "+see /help", "+/agent-doc foo.md"), ["/lint src", "/agent-doc foo.md"]),
        (D("+```", "+/a", "+```", "+~~~", "+/b", "+~~~", "+> /c", " /d", "-/e", "+/ ", "+//comment", "+/Up"), []),
        (D("+a <!--", "+/a", "+-->", "+`<!--`", "+/b"), ["/b"]),
        (D("-```", "+/a", "+```", "@@", "+/b"), ["/a", "/b"]),
    ],
    "is_builtin_command": [("/cost today", True), ("/costs", False), ("cost", False)],
    "parse_slash_commands_classified": [(D("+/doctor", "+/lint"), (["/lint"], ["/doctor"]))],
    "parse_slash_command_only_added_diff": [
        (D("+/lint", "+"), ["/lint"]),
        (D("+/lint", "+thanks"), None),
        (D(" /a"), None),
    ],
    "detect_prompt_preset_requests": [
        (D("+preset #1", "+presets release-check, #2, #1"), ["#1", "release-check", "#2"])
    ],
    "extract_prompt_preset_requests_from_text": [
        ("1. Presets quick, #7 and Docs.", ["quick", "#7", "Docs"]),
        ("preset values look wrong", []),
        ("```\npreset a\n```\n> preset b\npreset this-and-that", ["this-and-that"]),
    ],
    "extract_imperative_directives": [
        (D("+- [ ] [#idx] Add an index.", "+- [x] Fix the typo"), ["Add an index"]),
        (
            D("+do #id", "+build + install", "+Commit / push: done", "+> run tests", "+Run it?"),
            ["do #id", "build + install"],
        ),
    ],
    "diff_contains_imperative_directive": [(D("+go"), True), (D("+run tests"), True), (D("+sure?"), False)],
    "detect_queue_trigger": [(D("+Run queue, please"), True), (D("+run queue-worker"), False)],
    "detect_exchange_compaction_request": [
        (D("+compact exchange now"), True),
        (D("+1. compact exchange"), False),
        (D("+compact exchanges"), False),
    ],
    "detect_orchestration_request": [
        (D("+One by one:", "+- lint", "+- ship"), ("sequential", "One by one:", 2)),
        (D("+In parallel, in order", "+1. a", "+2. b"), ("parallel", "In parallel, in order", 2)),
        (D("+- a", "+- b after #a"), ("dag", "- a - b after #a", 2)),
        (D("+An asynchronous blockchain, in order to win", "+- a", "+- b"), None),
        (D("+### Re: a", "+They went in parallel.", "+- a", "+- b"), None),
    ],
}


@pytest.mark.parametrize("name, example", [(name, example) for name in EXAMPLES for example in EXAMPLES[name]])
def test_example(name, example):
    assert name in hooks.__all__ and getattr(hooks, name)(*example[:-1]) == example[-1]


TYPES = {
    "approval": [D("+go"), D("+Yes"), D("+❯ LGTM!"), D("+ok", "+", *HEAD_MOVED)],
    "simple_question": [D("+what is X?"), D("+ok?"), D("+" + "なぜ" * 60 + "？")],
    "boundary_artifact": [D(*HEAD_MOVED), D("-<!-- agent:boundary:a -->", "+<!-- agent:boundary:b -->")],
    "structural_change": [D("-gone"), D("-a", " b", "+a"), ""],
    "annotation": [D("-The cache is warm", "+The cache is warm: not at night")],
    "multi_topic": [D("+a", " b", "+c"), D("+a", "@@", "+b"), D("+a", "+---", "+b")],
    "content_addition": [D("+go ahead with the second option"), D("+a", " ", "+b"), D("+---", "+b"), D(" ```", "+go")],
}


@pytest.mark.parametrize("kind, diff", [(kind, diff) for kind in TYPES for diff in TYPES[kind]])
def test_the_type_of_a_diff(kind, diff):
    found, reason = hooks.classify_diff(diff)
    assert found is hooks.DiffType[kind.upper()] and 0 < len(reason) < 100


MARKERS = ["<!-- agent:exchange -->", "<!-- /agent:exchange -->", "<!-- agent:queue -->", "<!-- /agent:queue -->"]
PIECES = [
    "<!--",
    "-->",
    "<!",
    "--",
    "`",
    "``",
    "```",
    "~~~",
    "\n",
    "\n",
    "\n+",
    "\n-",
    "\r",
    " ",
    "a",
    "?",
    "❯",
    "- ",
    "@@",
]
PIECES += [
    "[//]: # (",
    ")",
    "\ufeff",
    "\u2028",
    "## User",
    "### Re: a",
    " (HEAD)",
    "## Assistant",
    "/a",
    "preset ",
    *MARKERS,
]


def soup(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(25)))


def test_stripping_is_idempotent_and_markers_survive():
    rng = random.Random(0)
    for _ in range(10_000):
        text = soup(rng)
        stripped = hooks.strip_comments(text)
        assert hooks.strip_comments(stripped) == stripped, text
        assert all(stripped.count(marker) >= text.count(marker) for marker in MARKERS), text


def test_no_function_raises_and_line_endings_make_no_difference():
    rng = random.Random(1)
    for name in [*EXAMPLES, "classify_diff"]:
        function = getattr(hooks, name)
        kinds = [p.annotation for p in inspect.signature(function).parameters.values() if p.default is p.empty]
        for _ in range(300) if set(kinds) <= {"str", "bool"} and "suppress" not in name else ():
            arguments = [soup(rng).replace("\r", "").replace("\ufeff", "") if kind == "str" else True for kind in kinds]
            saved = ["\ufeff" + a.replace("\n", "\r\n") if isinstance(a, str) else a for a in arguments]
            assert function(*arguments) == function(*saved), (name, arguments)


def test_no_added_word_is_lost():
    rng = random.Random(2)
    lines = ["", "text", "Why?", "- item", "```", "❯ hi", "## User", *MARKERS]
    for _ in range(1000):
        old = rng.choices(lines, k=rng.randrange(12))
        new = list(old)
        new.insert(rng.randint(0, len(new)), "NEEDLE")
        diff = hooks.unified_diff_from_contents("\n".join(old) + "\n", "\n".join(new) + "\n", None)
        assert any("NEEDLE" in change.text for change in hooks.classify_prompt_bearing_changes(diff)), diff
