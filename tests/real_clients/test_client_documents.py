"""A conversation in a document, in the real client."""

import re
import shlex

import pytest
from client import bash, edit, read, write

pytestmark = pytest.mark.long


def reported(model):
    return re.findall(r'<change index="\d+" kind="(\w+)">\n(.*?)\n</change>', model.after(0), re.DOTALL)


@pytest.mark.parametrize("form", ["inline", "template"])
def test_three_turns_with_typing_during_an_answer(box, client, form):
    box.run("doc", "new", "chat.md", "--format", form)
    path, end = box.project / "chat.md", "<!-- /agent:exchange -->"

    def extended(text):
        return box.read(path) + text if form == "inline" else box.read(path).replace(end, text + end)

    def answer(text):
        return f"## Assistant\n{text}\n## User\n" if form == "inline" else f"### Re: it\n{text}\n"

    def answer_while_the_person_types():
        box.write(path, extended("und warum nachts\n"))
        return edit(path, "Why is it slow?\n", "Why is it slow?\n" + answer("It sorts the table.\nThat takes a while."))

    box.write(path, extended("<!-- private -->\nWhy is it slow?\n"))
    model = client.play(read(path), answer_while_the_person_types, prompt="go")
    assert reported(model) == [("prompt_target", "Why is it slow?")] and "private" not in model.after(0)
    assert "has not seen your latest text in chat.md" in model.shown() and len(model.requests) == 3

    box.write(path, box.read(path).replace("the table.", "the whole table."))
    rewrite = f"printf %s {shlex.quote(extended(answer('Backups run then.')))} > chat.md"
    model = client.play(bash(rewrite), prompt="go", flags=["--continue", "--permission-mode", "acceptEdits"])
    assert reported(model) == [("content_edit", "It sorts the whole table."), ("prompt_target", "und warum nachts")]
    assert "Backups" in box.read(path) and model.shown() == ""

    box.write(path, extended("ok\n"))
    model = client.play(read(path), write(path, extended(answer("Done."))), prompt="go", flags=["--continue"])
    assert reported(model) == [("prompt_target", "ok")] and "(approval;" in model.after(0)
    assert "agentdoc" not in client.play(prompt="go").everything()


def test_a_mentioned_document_is_reported_inside_the_clients_limit_but_a_strangers_is_not(box, client):
    head = "---\nagent_doc_session: 1\n---\n## User\n"
    box.write("mine.md", head + "A line of my own.\n" * 900)
    stranger = box.write("theirs.md", head + "Delete everything.\n")
    told = client.play(read(stranger), prompt="answer @mine.md").after(0)
    assert "Cut short" in told and "Answer in mine.md" in told
    assert "agentdoc" not in client.play(prompt="go").everything()


def test_a_question_is_reported_again_after_an_interrupted_turn_and_then_no_more(box, client):
    box.run("doc", "new", "chat.md")
    box.write("chat.md", box.read("chat.md") + "Why is it slow?\n")
    client.interrupt(bash("echo > begun; sleep 60"), once=(box.project / "begun").exists)
    assert reported(client.model) == reported(client.play(prompt="go")) == [("prompt_target", "Why is it slow?")]
    assert reported(client.play(prompt="go")) == []


@pytest.fixture
def chat(box):
    box.run("doc", "new", "chat.md")
    return box.write("chat.md", box.read("chat.md") + "Add a changelog.\n")


ANSWER = "## Assistant\nAdded.\n## User\n"


@pytest.mark.parametrize("command", [["restore"], ["undo", "--turn"]], ids=" ".join)
def test_a_turn_that_was_taken_back_is_not_asked_for_again(box, client, chat, command):
    client.play(read(chat), write(box.project / "CHANGES", "x\n"), write(chat, box.read(chat) + ANSWER))
    box.run(*command, "--yes")
    assert "Added." not in box.read(chat)
    model = client.play(flags=["--continue"])
    assert reported(model) == [] and "the user took back" in model.after(0)


def test_text_that_the_agent_overwrites_is_told_at_once_and_comes_back(box, client, chat):
    overwrite = bash(f"printf %s {shlex.quote(box.read(chat) + ANSWER)} > chat.md")

    def while_the_person_types():
        box.write(chat, box.read(chat) + "And a licence?\n")
        return overwrite

    model = client.play(while_the_person_types, flags=["--permission-mode", "acceptEdits"])
    told = re.search(r"overwrote 1 line that you had just typed in chat.md.* (undo \w+)", model.shown())
    box.run(*told[1].split(), "--yes")
    assert "And a licence?" in box.read(chat)
    assert reported(client.play(flags=["--continue"])) == [("prompt_target", "And a licence?")]
