"""Whose words are they? The agent's are no prompt, and the person's are never lost."""

import pytest
from test_document_functions import END, D

import agentdoc_hooks as hooks


@pytest.mark.parametrize(
    "lines",
    [
        ["❯ **Verification:** the smoke test passed twice."],
        ["Verification: passed."],
        ["**What changed:**", "", "- Fix the cache", "- two tests"],
        ["### Session Summary", "", "*Compacted. Content archived.*", "", "Compacted content:", "- Archived 2 topics"],
    ],
    ids=lambda lines: lines[0],
)
def test_an_agents_report_is_no_prompt(lines):
    diff = D(" ### Re: the cache", *("+" + line for line in lines), END)
    assert hooks.extract_required_response_blocks(diff) == []
    assert lines[-1] in hooks.format_prompt_bearing_changes(diff)


@pytest.mark.parametrize(
    "lines",
    [
        [" ### Re: it", "+Plan: move the cache first"],
        [" ## User", "+**Verification:** do it by hand"],
        [" ### Re: it", "+**Verification:** passed.", "+", "+ich sehe das anders"],
        [" ### Re: it", "+Why?", "+## Re: your second point", "+I disagree"],
        [" ## User", "+- ```sh", "+  make", "+  ```", "+", "+and then rest"],
    ],
    ids=lambda lines: lines[1],
)
def test_the_persons_words_are_a_prompt(lines):
    assert hooks.extract_required_response_blocks(D(*lines, END))[-1].endswith(lines[-1][1:])


def test_a_fence_after_a_list_marker_is_a_fence():
    assert hooks.parse_slash_commands(D("+1. ```", "+   /quoted", "+   ```", "+/meant")) == ["/meant"]


@pytest.mark.parametrize(
    "text",
    [
        "<!-- stray\nWhy?\n## Assistant\nSo.\n## User\na --> b\n",
        "<!-- stray\nWhy?\n### Re: why\nSo.\na --> b\n",
        "Type <!-- to open one.\n\nWhy?\n\na --> b\n",
    ],
)
def test_a_stray_opener_hides_nothing(text):
    assert hooks.strip_comments(text) == text


def test_a_stray_opener_does_not_borrow_a_later_comments_end():
    assert hooks.strip_comments("<!-- stray\nWhy?\n<!-- private -->\n") == "<!-- stray\nWhy?\n"


def test_in_an_inline_document_no_heading_of_the_persons_is_an_answer(box):
    box.run("doc", "new", "chat.md")
    box.write("chat.md", box.read("chat.md") + "Why?\n### Re: your plan\nI disagree\n")
    assert 'kind="prompt_target">\nWhy?\n### Re: your plan\nI disagree' in box.prompt()["additionalContext"]


@pytest.mark.parametrize("word, found", [("Synchronous", True), ("synchronously", True), ("asynchronous", False)])
def test_synchronous_is_a_cue(word, found):
    assert bool(hooks.detect_orchestration_request(D(f"+{word}, please.", "+- do #a", "+- do #b"))) == found
