"""The worker's own side: one line in, one line out."""

import json

import pytest
from sandbox import LONG, changed_lines
from test_faults import FAULT
from worker import worker


def command_events(box):
    call = {"tool_use_id": "c1", "tool_input": {"command": "npm run task"}}
    before = box.payload("PreToolUse", "Bash", **call)
    run = {**before, "hook_event_name": "BridgeToolRun"}
    return {**before, "run_follows": True}, run, box.payload("PostToolUse", "Bash", **call)


def test_every_line_gets_one_answer_and_the_end_of_input_ends_it(rough_box):
    with worker(rough_box) as ask:
        junk = ["", "not json", "[]", '{"agentdoc_request": "unknown"}', '{"agentdoc_request": "command", "args": 7}']
        assert all(isinstance(ask(line), dict) for line in junk)
        ask.process.stdin.close()
        assert ask.process.wait(30) == 0 and ask.process.stdout.read() == b""


def test_the_drawn_diff_is_short_and_holds_no_secret_and_no_escape(box):
    box.commit()
    before, run, after = command_events(box)
    with worker(box) as ask:
        assert ask(before) == {"awaitsRun": True}
        ask(run)
        box.fill({".env": "KEY=hunter2\n", "a": "\x1b[2J\n" * 50, "b": "b\n", "c": "c\n"})
        secret, long, last = ask(after)["cards"]
    assert "hunter2" not in str(secret) and "1 more file" in last["notes"][-1]
    assert long["diff"] == "\n".join(["@@ -0,0 +1,6 @@", *["+\\x1b[2J"] * 6]) and long["notes"] == ["… 44 more lines"]


@pytest.mark.parametrize("has_waited", [False, True])
def test_a_command_whose_approval_is_never_heard_is_still_recorded(box, has_waited):
    box.commit()
    box.prompt()
    before, run, after = command_events(box)
    with worker(box) as ask:
        ask(before)
        if has_waited:
            ask({**run, "hook_event_name": "BridgeToolWait"})
        box.write("a", "new\n")
        ask(after)
    assert [(changed_lines(card), card["uncertain"]) for card in box.log()] == [(["+new"], False)]


def test_an_answer_counts_only_for_the_preview_that_was_shown(box):
    box.commit({"a": "one\n"})
    box.prompt()
    box.tool_bash("echo two > a")
    asking = {"agentdoc_request": "command", "command": "rollback", "cwd": str(box.project), "is_interactive": True}

    def ask(**fields):
        return json.loads(box.run("hook", stdin=json.dumps({**asking, **fields})).out)

    yes = ask()["question"]["choices"]["Yes, go back"]
    box.tool_bash("echo b > b")
    again = ask(**yes)["question"]
    assert "2 files" in again["text"] and box.read("a") == "two\n"
    assert "Restored 2 files" in ask(**again["choices"]["Yes, go back"])["text"] and list(box.tree()) == ["a"]


@pytest.mark.parametrize("fault", ["kill", "full"])
def test_a_worker_killed_at_any_write_loses_nothing_and_a_full_disk_spoils_nothing(rough_box, fault):
    box = rough_box
    box.commit({"a": "one\n", "b": "two\n"})
    intact = box.picture()
    for at in range(1, 200, 1 if LONG else 13):
        box.session = f"session-{at}"
        box.prompt()
        before, run, after = command_events(box)
        with worker(box, FAULT.format(at=at, kill=fault == "kill")) as ask:
            for event in (before, run, after):
                if event is after:
                    box.shell("echo more >> a; mv b c")
                if ask(event) is None:  # As the bridge does.
                    box.run("hook", stdin=json.dumps(event))
            ask.process.stdin.close()
            has_failed = b"FAULT" in ask.process.stderr.read()
        box.send("Stop")
        if fault == "full" and not box.turns("--session", box.session):  # It was full all through the command.
            box.shell("mv c b; sed -i /more/d a")
        else:
            box.restore()
        assert box.picture() == intact, at
        if not has_failed:
            break
    assert 10 < at < 180


def test_the_person_is_told_when_the_disk_is_full(rough_box):
    rough_box.prompt()
    stdin = json.dumps(rough_box.payload("UserPromptSubmit", prompt_id="next"))
    assert "the disk is full" in rough_box.run("hook", stdin=stdin, prelude=FAULT.format(at=1, kill=False)).out


@pytest.mark.parametrize(
    "tool, arguments, is_quiet",
    [
        ("Bash", {"command": "cat a"}, True),
        ("Bash", {"command": "git commit -m work"}, False),
        ("Bash", {"command": "make"}, False),
        ("Write", {"file_path": "a", "content": ""}, True),
        ("Write", {"file_path": "new", "content": ""}, True),
        ("Write", {"file_path": ".env", "content": ""}, False),
        ("mcp__files__write", {"path": "a"}, False),
    ],
)
def test_only_a_call_that_can_lose_nothing_is_quiet(box, tool, arguments, is_quiet):
    box.commit({"a": "one\n", ".env": "KEY=1\n"})
    box.prompt()
    with worker(box) as ask:
        assert ask(box.payload("PreToolUse", tool, tool_input=arguments)).get("quietBelow") == (
            40 if is_quiet else None
        )


def test_no_call_is_quiet_while_the_model_has_news_waiting(box):
    box.prompt()
    box.tool_write("a", "one\n")
    box.undo()
    with worker(box) as ask:
        assert ask(box.payload("PreToolUse", "Bash", tool_input={"command": "ls"})) == {}


def test_a_rename_is_drawn_as_one_line_and_a_deletion_as_one_even_without_its_text(box):
    box.commit({"old": "text\n" * 50, ".env": "KEY=1\n", "big": b"x" * (6 << 20)})
    before, run, after = command_events(box)
    with worker(box) as ask:
        ask(before)
        ask(run)
        box.shell("mv old new; rm .env big")
        cards = {card["name"]: card for card in ask(after)["cards"]}
    assert (cards["new"]["size"], cards["new"]["diff"]) == ("renamed from old", "")
    assert [cards[name]["notes"][0].split(";")[0] for name in (".env", "big")] == ["deleted"] * 2
    assert "more file" not in str(cards)


def test_the_few_rows_go_to_what_was_deleted(box):
    box.commit({"z": "precious\n"})
    before, run, after = command_events(box)
    with worker(box) as ask:
        ask(before)
        ask(run)
        box.shell("echo 1 | tee a b c d; rm z")
        assert [card["name"] for card in ask(after)["cards"]] == ["z", "a", "b"]
