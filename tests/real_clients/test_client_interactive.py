"""The real client in a terminal, where the person answers dialogs and presses Esc."""

import shutil
import threading
import time

import pytest
from client import bash, edit, read, write
from interactive import session
from sandbox import changed_lines

pytestmark = pytest.mark.long


def test_a_save_while_the_dialog_is_open_is_not_the_agents(box, client):
    path = box.write("a.txt", "one\n\n\n\ntwo\n")
    with session(client, read(path), edit(path, "one", "1"), "all finished") as screen:
        screen.expect("Do you want to make this edit")
        box.write(path, "one\n\n\n\nmine\n")
        screen.answer("1", until=lambda: not client.model.steps)
    assert box.read(path) == "1\n\n\n\nmine\n" and [changed_lines(card) for card in box.log()] == [["-one", "+1"]]
    box.run("undo", "--yes")
    assert box.read(path) == "one\n\n\n\nmine\n"


def test_a_repaired_edit_asks_like_any_other_and_a_no_leaves_no_trace(box, client):
    path = box.write("a.py", "if a:\n\tcall(1)\n")
    with session(client, read(path), edit(path, "    call(1)", "    call(2)"), "all finished") as screen:
        screen.expect("Do you want to make this edit")
        screen.answer("\x1b", until=lambda: "Rejected" in screen.text())
        screen.submit("never mind")
        screen.expect("all finished")
    assert box.read(path) == "if a:\n\tcall(1)\n" and box.log() == [] and list(box.cache.glob("*/toolu*")) == []
    assert "agentdoc" not in client.model.everything()


def test_a_command_stopped_with_esc_is_recorded_at_the_next_prompt(box, client):
    box.commit({"script": "echo half > a; sleep 60"})
    with session(client, bash("sh script"), "all finished", allowed="Bash") as screen:
        screen.wait_for((box.project / "a").exists)
        screen.answer("\x1b", until=lambda: "Interrupted" in screen.text())
        time.sleep(0.5)  # Nobody is back in their editor sooner.
        box.write("mine", "typed after Esc\n")
        screen.submit("never mind")
        screen.expect("all finished")
        assert [(card["command"], changed_lines(card)) for card in box.log()] == [("sh script", ["+half"])]


def test_the_person_can_let_the_agent_change_its_budget(box, client):
    box.commit({".ravenclaude/diff-budget.yaml": "red:\n  loc: 3\n"})
    limits = box.project / ".ravenclaude/diff-budget.yaml"
    with session(client, read(limits), write(limits, "red:\n  loc: 30\n"), "done", allowed="Read,Write") as screen:
        screen.expect("needs the user's word")
        assert "30" not in box.read(limits)
        screen.answer("1", until=lambda: not client.model.steps)
    assert "30" in box.read(limits)


@pytest.mark.parametrize("has_bridge", [True, False])
def test_a_prompt_that_is_typed_during_the_last_answer_gets_its_own_turn(box, client, has_bridge):
    if not has_bridge:
        shutil.rmtree(box.claude / "skills")
    box.commit({"a": "one\n"})
    is_typed = threading.Event()
    steps = [bash("echo b > b"), lambda: is_typed.wait(30) and "first", bash("echo c > c"), bash("rm a"), "second done"]
    with session(client, *steps, allowed="Bash") as screen:
        screen.wait_for(lambda: len(client.model.requests) == 2)
        screen.submit("and the rest")
        time.sleep(1)
        is_typed.set()
        screen.wait_for(lambda: not client.model.steps)
    assert [(turn["prompt"], turn["files"]) for turn in box.turns()] == [("and the rest", 2), ("work", 1)]
