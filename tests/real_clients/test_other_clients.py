"""Codex, Gemini CLI and Copilot CLI themselves, judged by what their model receives and what is on disk."""

import os
import time

import pytest
from client import Client, bash
from interactive import Screen
from other_clients import Codex, Copilot, CopilotWithGpt, Gemini, call, patch_text
from resident import doors, processes_of, wait_until
from sandbox import changed_lines

LARGE = 101 * 2**20
each_host = pytest.mark.parametrize("kind", [Codex, Gemini, Copilot])
each_edit_tool = pytest.mark.parametrize("kind", [Codex, Gemini, Copilot, CopilotWithGpt])


def summary(box):
    return [(box.names([card["path"]])[0], changed_lines(card), card["uncertain"]) for card in box.log("--all")]


@each_host
@pytest.mark.parametrize("where", [(), ("--project",)], ids=["user", "project"])
def test_a_turn_is_recorded_and_restored_and_the_agent_is_told(box, start_agent, kind, where):
    agent = start_agent(kind, *where)
    box.commit({"a": "one\n", "sub/b": "b\n", "script": "rm -r sub"})
    before = box.picture()
    steps = [agent.edit("a", "one", "two"), agent.write("new", "hi\n"), agent.shell("sh script; exit 3")]
    agent.play(*steps, agent.shell("cat a"), prompt="shuffle them")
    assert summary(box) == [("a", ["-one", "+two"], False), ("new", ["+hi"], False), ("sub/b", ["-b"], False)]
    assert {(card["host"], card["prompt"]) for card in box.log()} == {(agent.name, "shuffle them")}
    assert "agentdoc:" not in agent.everything()
    box.restore()
    assert box.picture() == before
    if not (where and kind is Copilot):  # It does not take --trust-folder with --continue.
        agent.play(agent.shell("true"), prompt="and now?", resume=True)
        assert agent.everything().count("the user took back") == 1


def test_codex_a_projects_hooks_work_in_a_session_that_is_started_in_a_subfolder(box, start_agent):
    agent = start_agent(Codex, "--project")
    box.commit({"sub/a": "one\n"})
    agent.play(agent.shell("rm a"), cwd=box.project / "sub")
    assert summary(box) == [("sub/a", ["-one"], False)]


NESTED = "def f():\n\tif a:\n\t\tx = 1\n\treturn x\n"


@each_edit_tool
def test_an_edit_is_rewritten_only_where_the_host_would_get_it_wrong(box, start_agent, kind):
    agent = start_agent(kind)
    box.commit({"deeper": NESTED, "flat": NESTED, "blank": "a = 1\n\nb = 2\nc\n", "absent": NESTED})
    agent.play(
        agent.edit("deeper", "    if a:\n        x = 1", "    if a:\n        if b:\n            x = 2"),
        agent.edit("flat", "    return x", "    return y"),
        agent.edit("blank", "a = 1\nb = 2", "a = 1\nb = 3"),
        agent.edit("absent", "\tif quite_another_thing:\n\t\tz = 9", "\tpass"),
        agent.shell("echo done > absent"),
    )
    assert box.read("deeper") == "def f():\n\tif a:\n\t\tif b:\n\t\t\tx = 2\n\treturn x\n"
    assert box.read("flat") == NESTED.replace("return x", "return y") and "b = 3" in box.read("blank")
    assert ["adjusted to fit" in agent.after(step) for step in (1, 2, 3)] == [True, kind is Codex, kind is Codex]
    assert "agentdoc: about the failed Edit of absent" in agent.after(4)
    assert [(name, doubt) for name, _, doubt in summary(box)] == [
        (n, False) for n in ("deeper", "flat", "blank", "absent")
    ]


@each_host
def test_the_budget_warns_and_denies(box, start_agent, kind):
    agent = start_agent(kind)
    box.commit({".ravenclaude/diff-budget.yaml": "defaults:\n  loc: 5\nred:\n  loc: 20\n"})
    limits = ".ravenclaude/diff-budget.yaml"
    steps = [agent.write("a", "x\n" * 9), agent.write("b", "y\n" * 30), agent.edit(limits, "  loc: 20", "  loc: 99")]
    agent.play(*steps, agent.shell("seq 30 > c"))
    assert "is yellow" in agent.after(1) and "in the red" in agent.after(2) and "is red" in agent.after(4)
    assert [name for name, _, _ in summary(box)] == ["a", "c"] and "99" not in box.read(limits)


@each_host
def test_a_document_is_reported_and_the_context_fill_is_known(box, start_agent, kind):
    agent = start_agent(kind)
    box.configure(context={"mode": "enforce", **({"window": 200_000} if kind is Gemini else {})})
    box.run("doc", "new", "chat.md")
    box.commit()
    box.write("chat.md", box.read("chat.md") + "Why is it blue?\n")
    agent.tokens = {Codex: 120_000, Gemini: 90_000, Copilot: 75_000}[kind]
    agent.play(*(agent.shell("sleep 0.3") for _ in range(4)))
    assert agent.after(0).count("the user changed chat.md") == 1 and "Why is it blue?" in agent.after(0)
    assert agent.everything().count("% full. Mark what") == 1


@pytest.mark.parametrize("kind", [Codex, CopilotWithGpt])
def test_a_patch_of_several_files(box, start_agent, kind):
    agent = start_agent(kind)
    box.commit({"a": "one\n", "gone": "x\n", "old": "kept\nline\n"})
    before = box.picture()
    moved = ["*** Update File: old", "*** Move to: sub/moved", "@@", " kept", "-line", "+LINE"]
    parts = ["*** Update File: a", "@@", "-one", "+two", "*** Delete File: gone", "*** Add File: new", "+hi", *moved]
    agent.play(call("apply_patch", patch_text(*parts)))
    assert [name for name, _, _ in summary(box)] == ["a", "gone", "new", "sub/moved", "old"]
    box.undo("old")
    assert box.read("old") == "kept\nline\n" and not (box.project / "sub/moved").exists()
    box.restore()
    assert box.picture() == before


@each_host
def test_calls_of_one_step(box, start_agent, kind):
    agent = start_agent(kind)
    box.commit({"a": "one\n\n\n\ntwo\n"})
    before = box.picture()
    agent.play([agent.edit("a", "one", "1"), agent.edit("a", "two", "2"), agent.shell("echo b > b")])
    assert box.read("a") == "1\n\n\n\n2\n"
    changes = [line for name, lines, _ in summary(box) for line in lines]
    assert sorted(changes) == ["+1", "+2", "+b", "-one", "-two"]
    box.restore()
    assert box.picture() == before


@each_host
def test_a_command_that_goes_on_after_its_call(box, start_agent, kind):
    agent = start_agent(kind)
    box.commit({"script": "sleep 2; echo late > late"})
    long = {Codex: {"yield_time_ms": 250}, Gemini: {"is_background": True}, Copilot: {"mode": "async"}}[kind]
    agent.play(agent.shell("sh script", **long), lambda: time.sleep(3.5) or agent.shell("true"))
    assert [name for name, _, _ in summary(box)] == ["late"]


@each_host
def test_a_worker_holds_a_large_file_for_the_turn_and_ends_with_the_client(box, start_agent, kind):
    agent = start_agent(kind)
    box.commit({".gitignore": "video\n", "script": "import os\nos.remove('oediv'[::-1])\n"})
    os.truncate(box.write("video", "frames"), LARGE)
    agent.play(lambda: wait_until(lambda: doors(box)) and agent.shell("ls"), agent.shell("python3 script"))
    assert not (box.project / "video").exists()
    wait_until(lambda: not processes_of(box) and not doors(box))
    box.restore()
    assert (box.project / "video").read_bytes() == b"frames".ljust(LARGE, b"\0")


def test_gemini_asks_in_a_terminal_and_denies_without_one(box, start_agent):
    agent = start_agent(Gemini)
    box.configure(record={"secrets": ["vault"]})
    box.commit({"vault": "only here\n"})
    assert "cannot ask the user" in agent.play(agent.shell("rm vault")).after(1)
    arguments = ["--model", "gemini-2.5-pro", "--approval-mode", "yolo", "--prompt-interactive", "work"]
    with agent.serving([agent.shell("rm vault")], arguments) as argv:
        with Screen(box, argv, agent.env, size=(50, 120)) as screen:
            screen.expect("Allow once")
            assert box.read("vault") == "only here\n" and "record.secrets" in screen.output.decode()
            screen.answer("\r", until=lambda: not (box.project / "vault").exists())


def test_codex_a_patch_inside_a_command_leaves_nothing_open(box, start_agent):
    agent = start_agent(Codex)
    box.commit({"a": "one\n", "script": "echo b > b"})
    inside = f"apply_patch <<'EOF'\n{agent.edit('a', 'one', 'two')['arguments']}EOF\n"
    agent.play(agent.shell(inside), agent.shell("sh script"))
    assert summary(box) == [("a", ["-one", "+two"], False), ("b", ["+b"], False)]


def test_codex_a_rewritten_patch_is_still_held_by_the_sandbox(box, start_agent):
    agent = start_agent(Codex)
    box.commit({"a": NESTED})
    agent.sandbox = "read-only"
    agent.play(agent.edit("a", "    return x", "    return y"))
    assert "adjusted to fit" in agent.after(1) and box.read("a") == NESTED and box.log() == []


def test_codex_a_rewritten_patch_still_needs_approval(box, start_agent):
    agent = start_agent(Codex)
    box.commit({"a": NESTED})
    arguments = ["--sandbox", "read-only", "--ask-for-approval", "on-request", *agent.trust, "work"]
    with agent.serving([agent.edit("a", "    return x", "    return y")], arguments) as argv:
        with Screen(box, argv, agent.env, size=(50, 120)) as screen:
            screen.expect("Use existing model")
            screen.answer("2", until=lambda: agent.requests)
            screen.expect("make the following edits")
            assert box.read("a") == NESTED
            screen.answer("y", until=lambda: box.read("a") != NESTED)
    assert box.read("a") == NESTED.replace("return x", "return y")


def test_codex_skips_the_hooks_until_the_person_trusts_them(box, start_agent):
    agent = start_agent(Codex)
    box.commit()
    agent.trust = []
    agent.play(agent.shell("echo b > b"))
    assert box.read("b") == "b\n" and box.log("--all") == []


@pytest.mark.parametrize("own_hooks", [False, True])
def test_copilot_with_a_copy_vendored_for_claude_code_records_once(box, start_agent, own_hooks):
    agent = start_agent(Copilot)
    box.run("install", "--project")
    own_hooks or box.run("uninstall", "--host", "copilot")
    box.commit({"a": "one\n"})
    agent.play(agent.edit("a", "one", "two"), agent.shell("echo b > b"))
    assert summary(box) == [("a", ["-one", "+two"], False), ("b", ["+b"], False)]


def test_copilots_subagent_works_for_its_parents_prompt(box, start_agent):
    agent = start_agent(Copilot)
    box.commit()
    task = call("task", {"description": "help", "prompt": "sub work", "agent_type": "general-purpose", "name": "help"})
    agent.play(task, agent.shell("echo s > s"), "finished", agent.shell("echo m > m"))
    assert [(card["agent"], card["prompt"]) for card in box.log()] == [("general-purpose", "work"), (None, "work")]
    assert len(box.turns()) == 1


def test_two_agents_share_one_history_and_one_budget(box, start_agent, client_binary):
    agent = start_agent(Codex)
    box.run("install")
    box.commit({"a": "one\n"})
    Client(box, client_binary).play(bash("seq 300 > first"))
    assert "is yellow" in agent.play(agent.shell("seq 300 > second")).after(1)
    assert [card["host"] for card in box.log("--all")] == ["claude", "codex"]
    box.restore()
    assert sorted(box.tree()) == ["a", "first"]
