"""A host is only a reader and a writer: one with no call ids, no steps and edits of several files gets every part."""

import json

import pytest

PLAIN_HOST = """
def read(payload, word, context):
    if "moment" not in payload:
        return None
    texts = payload.get("texts", {})
    files = [
        hooks.FileUse(name, context.resolve(name), text=text, predict=lambda _, text=text: text.encode())
        for name, text in texts.items()
    ]
    kind = "edit" if files else "shell" if "run" in payload else ""
    call = hooks.ToolCall(kind, "tool", files=files, command=payload.get("run", ""))
    return hooks.Event(payload["moment"], "moment", "plain", context.folder, prompt=payload.get("say", ""), call=call)

def write(event, reply):
    return {"tell": reply.context, "refuse": reply.reason}

hooks.HOSTS.append(hooks.CLAUDE_CODE._replace(name="plain", read=read, write=write, reports_steps=False))
"""


@pytest.fixture
def send(box):
    def deliver(moment, **fields):
        return json.loads(box.run("hook", stdin=json.dumps({"moment": moment, **fields}), prelude=PLAIN_HOST).out)

    box.commit({"a": "one\n", "b": "two\n"})
    deliver("start")
    deliver("prompt", say="change both")
    return deliver


def test_an_edit_of_several_files_and_a_command_are_recorded_and_undone(box, send):
    before = box.tree()
    texts = {"a": "ONE\n", "b": "TWO\n"}
    send("before", texts=texts)
    for name, text in texts.items():
        box.write(name, text)
    send("after", texts=texts)
    send("before", run="echo three > c")
    box.write("c", "three\n")
    send("after", run="echo three > c")
    assert [(card["path"][-1], card["added"]) for card in box.log()] == [("a", 1), ("b", 1), ("c", 1)]
    box.run("undo", "--turn", "--yes")
    assert box.tree() == before


def test_the_budget_counts_all_files_of_one_edit(box, send):
    box.configure(budget={"mode": "enforce"})
    assert send("before", texts={"a": "x\n" * 300})["refuse"] == ""
    assert send("before", texts=dict.fromkeys("abcd", "x\n" * 300))["refuse"] != ""


def test_documents_are_reported(box, send):
    box.run("doc", "new", "chat.md")
    box.write("chat.md", box.read("chat.md") + "\nWhy is the sky blue?\n")
    assert "Why is the sky blue?" in send("prompt", say="go on")["tell"]
