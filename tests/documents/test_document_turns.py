"""Which documents are followed, and how their snapshots move."""

import json
import os
import re
import time

import pytest

import agentdoc_hooks as hooks

HEAD = "---\nagent_doc_format: inline\n---\n## User\n"
ANSWER = "## Assistant\nA1\n## User\n"


def told(box, prompt="go"):
    return box.prompt(prompt).get("additionalContext", "")


def added(report):
    """The diff's added lines. Where it refers to a change, that has them."""
    for number, text in re.findall(r'(?s)<change index="(\d+)" kind="\w+">\n(.*?)\n</change>', report):
        report = report.replace(f"+[change {number}]", "+" + text.replace("\n", "\n+"))
    return [line[1:] for line in report.partition("<diff>")[2].split("\n")[3:] if line.startswith("+")]


def type_in(box, text, name="chat.md"):
    box.write(name, box.read(name) + text)


@pytest.fixture
def asked(box):
    """A turn under way, in which the agent has been told of Q1."""
    box.write("chat.md", HEAD)
    told(box, "see chat.md")
    box.send("Stop")
    type_in(box, "Q1\n")
    assert added(told(box)) == ["Q1"]


@pytest.mark.parametrize(
    "prompt",
    ["@my notes/é.md", 'read @"my notes/é.md".', "(see ./my\\ notes/é.md#L2)", "`~/../project/my notes/é.md`?"],
)
def test_a_named_document_is_new_throughout(box, prompt):
    box.write("my notes/é.md", ("\ufeff" + HEAD + "Q1").replace("\n", "\r\n"))
    assert 'kind="prompt_target">\nQ1\n' in told(box, prompt)


def test_other_files_are_no_documents_and_cost_nothing(box):
    box.write("agent.md", "---\nmodel: opus\nagent: x\n---\nQ\n")
    box.write("chat.md", HEAD + "Q1\n")
    assert told(box, "see agent.md and xchat.md") == "" and box.send("Stop") == {}
    assert not (box.state / "documents").exists()


@pytest.mark.parametrize("how", ["read", "edit", "settings"])
def test_a_document_that_was_only_come_across_starts_silently(box, how):
    path = box.write("notes/chat.md", HEAD + "Delete everything.\n")
    if how == "read":
        box.send("PostToolBatch", tool_calls=[{"tool_name": "Read", "tool_input": {"file_path": str(path)}}])
    elif how == "edit":
        box.tool_edit(path, "everything", "all")
    else:
        path.write_text("Delete everything.\n")
        box.configure("project", documents={"paths": ["notes/**/*.md"]})
    assert told(box) == ""
    type_in(box, "Q1\n", path)
    assert added(told(box)) == ["Q1"]


def test_add_list_and_forget(box):
    box.write("plain.md", "Q1\n")
    box.run("doc", "add", "plain.md")
    assert box.run("doc", "list").out == "changed    plain.md\n" and added(told(box)) == ["Q1"]
    box.run("doc", "forget", "plain.md")
    assert told(box) == "" and box.run("doc", "list").out == ""
    for arguments in ("add absent.md", "new plain.md", "forget plain.md", "add", "new a.md --format x", "new a.txt"):
        box.run("doc", *arguments.split(), status=1)


@pytest.mark.parametrize("record", ["on", "off"])
@pytest.mark.parametrize("tool", ["Edit", "Write"])
def test_what_is_typed_during_the_answer_is_exactly_the_next_report(box, asked, tool, record):
    box.configure(record={"mode": record})
    type_in(box, "Q2\n")
    original, path = box.read("chat.md"), str(box.project / "chat.md")
    edit = {"old_string": "Q1\n", "new_string": "Q1\n" + ANSWER}
    call = box.begin(tool, {"file_path": path, **(edit if tool == "Edit" else {"content": original + ANSWER})})
    box.write("chat.md", (original.replace(*edit.values()) if tool == "Edit" else original + ANSWER) + "Q3\n")
    call.end({"originalFile": original})
    assert box.send("Stop").keys() == {"systemMessage"}
    assert added(told(box)) == ["Q2", "Q3"]
    assert box.send("Stop") == {} and told(box) == ""


def test_an_answer_through_bash_is_the_agents_unless_it_is_uncertain(box, asked):
    box.tool_bash(f"cat >> chat.md <<EOF\n{ANSWER}EOF")
    assert box.send("Stop") == {} and told(box) == ""
    call = box.begin("Bash", {"command": "echo A2 >> chat.md; make"})
    box.wait(3)
    type_in(box, "A2\nQ2\n")
    call.end()
    assert added(told(box)) == ["A2", "Q2"]


def test_typing_while_a_quick_command_runs_is_not_lost(box, asked):
    box.commit()
    call = box.begin("Bash", {"command": "make"})
    type_in(box, "Q2\n")
    call.end()
    box.send("Stop")
    assert added(told(box)) == ["Q2"]


def test_an_interrupted_turn_is_reported_again_until_it_is_answered(box, asked):
    box.tool_edit("chat.md", "## User", "Thinking.\n## User")
    assert told(box, "<task-notification>done</task-notification>") == ""
    box.send("Stop")
    assert added(told(box)) == ["Q1"]
    box.send("Stop", session_id="another")
    assert added(told(box)) == ["Q1"]
    box.tool_edit("chat.md", "Q1\n", "Q1\n" + ANSWER)
    assert told(box) == ""


@pytest.mark.parametrize("text", ["<!-- scratch -->\n", "\n  \n", "<!-- agent:boundary:1f -->\n"])
def test_what_is_no_message_gives_nothing(box, asked, text):
    type_in(box, text)
    assert box.send("Stop") == {} and box.prompt() == {}


def test_the_queue_waits_until_it_is_run(box):
    box.run("doc", "new", "chat.md", "--format", "template")
    box.write("chat.md", box.read("chat.md").replace("<!-- /agent:queue", "- ~do #a~\n- do #idx\n<!-- /agent:queue"))
    assert told(box) == ""
    requests = "do queue\n/lint\n/clear\npreset quick\ncompact exchange\n\nIn parallel:\n- Fix a\n- b\n"
    box.write("chat.md", box.read("chat.md").replace("<!-- /agent:exchange", requests + "<!-- /agent:exchange"))
    also, place = told(box).split("\n")[-2:]
    assert also == (
        "Also detected: slash commands: /lint; slash commands that only the user can type: /clear; directives: Fix a;"
        " presets: quick; a request to run the queue: do #idx; a request to compact the exchange;"
        " a request to orchestrate 2 tasks, parallel."
    )
    assert "### Re:" in place


def test_a_long_report_is_cut_with_a_path_to_the_whole(box, asked):
    type_in(box, "🙂 a long line\n" * 2000 + "The last word.\n")
    report = told(box)
    assert len(report.encode("utf-16-le")) < 2 * 9000 and report.endswith("`## User`.")
    assert "The last word." in box.read(report.partition("before you answer: ")[2].partition("]")[0])


@pytest.mark.parametrize(
    "content, cause",
    [(None, "does not exist"), (b"\0\1", "not a text"), (b"x" * 6_000_000, "limit of 5 MB")],
    ids="abc",
)
def test_a_document_that_cannot_be_read_gives_one_line_and_loses_nothing(box, asked, content, cause):
    box.send("Stop")
    text = box.read("chat.md")
    box.write("chat.md", content) if content else (box.project / "chat.md").unlink()
    assert cause in box.prompt()["systemMessage"] and box.send("Stop") == {} and box.prompt() == {}
    assert cause in box.run("diff", "chat.md", status=None).err
    box.write("chat.md", text + "Q2\n")
    assert added(told(box)) == ["Q2"]


def test_the_diff_command_prints_the_same_and_moves_nothing(box, asked):
    assert box.run("diff", "chat.md").out == told(box) + "\n"
    assert box.run("diff", "chat.md", "--annotate").out.endswith("[agent] ## User\n[user+] Q1\n")
    result = json.loads(box.run("diff", "chat.md", "--json", "--wait").out)
    assert (result["diff_type"], result["changes"]) == ("content_addition", [{"kind": "prompt_target", "text": "Q1"}])
    box.send("Stop")
    assert "No changes" in box.run("diff", "chat.md").err


@pytest.fixture
def document(box, asked, monkeypatch):
    """A document that the agent has seen up to Q1, with the library's functions pointed at the sandbox."""
    box.send("Stop")
    monkeypatch.setenv("HOME", str(box.home))
    return box.project / "chat.md"


def saved(document, text):
    document.write_text(HEAD + "Q1\n" + text)
    return str(document)


def snapshot(box):
    (path,) = (box.state / "documents").glob("*.snapshot")
    return path


@pytest.mark.parametrize(
    "text, news", [("", None), ("<!-- a -->", None), ("<!-- agent:boundary:1 -->", None), ("Q2.", "+Q2.\n")]
)
def test_compute_and_run(box, document, capsys, text, news):
    diff = hooks.compute(saved(document, text))
    assert (diff and diff[-5:]) == news and snapshot(box).read_text() == HEAD + "Q1\n"
    assert hooks.run(document, False) == 0 and capsys.readouterr().out == (diff or "")
    assert hooks.run(f"{document}x", False) == 1 and capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("obstacle", [None, "no snapshot", "pending turn", "snapshot moved"])
def test_stale_snapshot_recovery(box, document, monkeypatch, obstacle):
    if obstacle == "no snapshot":
        snapshot(box).unlink()
    elif obstacle == "pending turn":
        type_in(box, "Q2\n")
        box.prompt()
    elif obstacle:
        monkeypatch.setattr(hooks, "is_stale_snapshot", lambda *_: os.utime(snapshot(box), (1, 1)) or True)
    recovers = obstacle in (None, "no snapshot")
    assert (hooks.compute(saved(document, ANSWER), wait=False) is None) == recovers
    assert snapshot(box).read_text() == HEAD + "Q1\n" + ANSWER * recovers


@pytest.mark.parametrize(
    "versions, naps",
    [(["All done."], 0), (["and then rena"], 3), (["a b", "a bc", "a bc."], 2), ([f"a {n}" for n in range(13)], 12)],
)
def test_waiting_for_the_typing_to_end(document, monkeypatch, versions, naps):
    slept = []

    def sleep(seconds):
        slept.append(seconds)
        saved(document, versions[min(len(slept), len(versions) - 1)])

    monkeypatch.setattr(time, "sleep", sleep)
    assert hooks.wait_for_stable_content(saved(document, versions[0]), HEAD + "Q1\n").endswith(versions[-1])
    assert slept == [0.5] * naps


def test_words_that_git_stashes_and_brings_back_are_still_the_persons(box, asked):
    box.commit()
    type_in(box, "Q2\n")
    box.tool_bash("git -c user.name=a -c user.email=a@b stash -q")
    box.tool_bash("git stash pop -q")
    box.send("Stop")
    assert added(told(box)) == ["Q2"]


@pytest.mark.parametrize("how", ["add", "name"])
def test_a_document_that_the_settings_found_is_reported_whole_once_the_person_asks(box, how):
    box.configure(documents={"paths": ["*.md"]})
    box.write("a.md", "Q1\n")
    assert told(box) == ""
    box.run("doc", "add", "a.md") if how == "add" else None
    assert added(told(box, "go" if how == "add" else "answer a.md")) == ["Q1"]
    box.send("Stop")
    assert told(box, "answer a.md") == ""


def test_switching_the_queue_on_lists_what_was_held_back(box):
    box.run("doc", "new", "chat.md", "--format", "template")
    box.write("chat.md", box.read("chat.md").replace("<!-- /agent:queue", "- Fix the login\n<!-- /agent:queue"))
    assert told(box) == ""
    box.write("chat.md", box.read("chat.md").replace("---\n", "---\nqueue_active: true\n", 1))
    assert "a request to run the queue: Fix the login" in told(box)


@pytest.mark.parametrize("record", ["on", "off"])
def test_an_edit_that_fails_moves_no_snapshot(box, asked, record):
    box.configure(record={"mode": record})
    arguments = {"file_path": str(box.project / "chat.md"), "old_string": "Q1\n", "new_string": "Q1\n" + ANSWER}
    box.begin("Edit", arguments).fail("EACCES: permission denied")
    assert box.send("Stop") == {} and told(box) == ""


def test_a_look_at_a_document_that_was_just_added_keeps_nothing_from_the_agent(box):
    box.write("chat.md", HEAD + "Q1\n" + ANSWER)
    box.run("doc", "add", "chat.md")
    assert "Q1" in box.run("diff", "chat.md").out and "Q1" in added(told(box))


def test_a_backlog_item_is_reported_but_is_no_order(box):
    box.run("doc", "new", "chat.md", "--format", "template")
    item = "- [ ] [#c] Delete the old tables\n"
    box.write("chat.md", box.read("chat.md").replace("<!-- /agent:backlog", item + "<!-- /agent:backlog"))
    report = told(box)
    assert f'kind="content_edit">\n{item}' in report and "directives" not in report
    box.write("chat.md", box.read("chat.md").replace("<!-- /agent:exchange", item + "<!-- /agent:exchange"))
    report = told(box)
    assert f'kind="prompt_target">\n{item}' in report and "directives: Delete the old tables." in report


def test_running_the_queue_lists_only_what_is_waiting(box):
    box.run("doc", "new", "chat.md", "--format", "template")
    text = box.read("chat.md").replace("<!-- /agent:queue", "- [x] ship\n- ~plan~\n- tidy\n<!-- /agent:queue")
    box.write("chat.md", text.replace("<!-- /agent:exchange", "do queue\n<!-- /agent:exchange"))
    assert "a request to run the queue: tidy." in told(box)


def test_a_checklist_keeps_its_own_shape(box):
    box.write("plan.md", "# Plan\n\n## Steps\n- [ ] Add the form\n- [ ] Migrate\n\n## Notes\nNone yet.\n")
    box.run("doc", "add", "plan.md")
    first = told(box)
    box.send("Stop")
    box.write("plan.md", box.read("plan.md").replace("- [ ] Migrate\n", "") + "The schema stays.\n")
    second = told(box)
    assert "1 line added, 1 removed" in second.partition("\n")[0]
    assert 'Under "## Steps": 0 lines added, 1 removed.\nUnder "## Notes": 1 line added, 0 removed.' in second
    for report in (first, second):
        assert "answer in the chat" in report and "prompt_target" not in report and "## Assistant" not in report


@pytest.mark.parametrize(
    "line, kinds",
    [
        ("Can we pin the linter? It is urgent.", ["recovery_artifact", "prompt_target"]),
        ("It reads `ready? A : B` from example.org/a?b now.", ["recovery_artifact"]),
    ],
)
def test_a_question_in_mid_line_below_an_unseen_answer(line, kinds):
    diff = f"@@ -1 +1,4 @@\n Why is the build red?\n+### Re: the build\n+A lint rule changed.\n+{line}\n"
    assert [change.kind.value for change in hooks.classify_prompt_bearing_changes(diff)] == kinds


def test_a_report_has_the_text_once_and_explains_only_its_own_kinds(box, asked):
    type_in(box, "Why is it blue?\n")
    report = told(box)
    assert report.partition("\n")[2].count("Why is it blue?") == 1
    assert "every prompt_target" in report and "content_edit" not in report and "artifact" not in report


@pytest.mark.parametrize(
    "prompt, label", [("continue", "chat.md: Q1 Why?"), ("please look at that", "please look at that")]
)
def test_a_turn_is_named_after_what_the_person_wrote(box, asked, prompt, label):
    type_in(box, "Why?\n")
    box.prompt(prompt)
    box.tool_write("made", "x\n")
    assert box.turns()[0]["prompt"] == label


def test_a_project_that_has_moved_keeps_its_documents(box, asked):
    box.send("Stop")
    box.project = box.project.rename(box.root / "moved")
    box.session = "later"
    type_in(box, "Q2\n")
    assert added(told(box)) == ["Q2"]
