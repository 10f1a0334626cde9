"""The model is told, once, of what the person has taken back."""

import pytest
from client import bash, write
from sandbox import MODULE, PYTHON


def told(reply):
    return reply.get("additionalContext", "")


def step(box, **fields):
    return told(box.send("PostToolBatch", tool_calls=[], **fields))


@pytest.fixture
def worked(box):
    box.write("old.py", "1\n")
    box.prompt("Add a cache")
    box.tool_edit("old.py", "1", "2")
    box.tool_write("src/new.py", "x\n")
    box.send("Stop")


@pytest.mark.parametrize("command", ["restore", "undo --turn"])
def test_the_next_prompt_names_the_prompt_and_the_files_once(box, worked, command):
    box.run(*command.split(), "--yes")
    note = told(box.prompt())
    assert "took back" in note
    assert all(name in note for name in ('"Add a cache"', '"old.py"', '"src/new.py"'))
    assert "\n" not in note
    assert step(box) == ""
    assert told(box.prompt()) == ""


def test_an_undo_of_one_change_names_only_its_file(box, worked):
    box.run("undo", "--yes")
    note = told(box.prompt())
    assert "src/new.py" in note
    assert "old.py" not in note


def test_in_mid_turn_it_comes_with_the_main_agents_next_step(box, worked):
    box.prompt()
    box.run("undo", "--yes")
    assert step(box, agent_id="a1") == ""
    assert "src/new.py" in step(box)
    assert told(box.prompt()) == ""


def test_it_outlasts_a_stop_and_a_resume(box, worked):
    box.run("restore", "--yes")
    assert box.send("Stop") == {}
    box.send("SessionEnd")
    box.send("SessionStart", source="resume")
    assert "Add a cache" in told(box.prompt())


def test_each_session_hears_only_of_its_own_work(box, worked):
    box.session = "session-2"
    box.prompt("Write the docs")
    box.tool_write("docs.txt", "x\n")
    box.run("undo", "old.py", "docs.txt", "--yes")
    notes = [told(box.send("UserPromptSubmit", prompt="go", session_id=f"session-{number}")) for number in (1, 2, 3)]
    assert ["old.py" in note for note in notes] == [True, False, False]
    assert ["docs.txt" in note for note in notes] == [False, True, False]


def test_nothing_is_said_when_nothing_was_taken_back(box, worked):
    box.run("restore", "--dry-run")
    box.run("restore", stdin="n\n", status=1)
    assert told(box.prompt()) == ""


def test_a_file_that_was_left_is_named_only_as_staying(box, worked):
    box.write("old.py", "mine\n")
    box.run("restore", "--yes", status=1)
    taken_back, _, staying = told(box.prompt()).partition("stays in")
    assert "old.py" not in taken_back and "old.py" in staying


def test_an_agent_that_ran_the_undo_itself_is_not_told(box, worked):
    box.prompt("Undo that")
    call = box.begin("Bash", {"command": "agentdoc-hooks undo --yes"})
    box.run("undo", "--yes")
    call.end()
    assert step(box) == ""


def test_the_person_may_undo_while_another_command_of_the_agents_runs(box, worked):
    box.prompt()
    call = box.begin("Bash", {"command": "make test"})
    box.run("undo", "--yes")
    call.end()
    assert "src/new.py" in step(box)


def test_a_redo_is_told_too(box, worked):
    name = box.run("restore", "--yes").out.split()[-1]
    box.prompt()
    box.run("undo", name, "--yes")
    assert "is there again" in told(box.prompt())


def test_one_hunk_is_told_as_a_part(box):
    box.write("a", "1\n" + "\n" * 9 + "2\n")
    box.prompt()
    box.tool_write("a", "one\n" + "\n" * 9 + "two\n")
    box.run("undo", "--hunk", "2", "--yes")
    assert "part of a change" in told(box.prompt())


def test_it_stays_short_for_many_prompts_and_files(box):
    for number in range(5):
        box.prompt(f"Job {number} " + "and so on " * 30)
        box.tool_bash(f"for n in $(seq 30); do echo x > f{number}-$n; done")
    box.run("restore", "--back", "5", "--yes")
    note = told(box.prompt())
    assert '"Job 0' in note
    assert "2 later ones" in note
    assert "140 more" in note
    assert len(note) < 700


def test_a_files_name_stays_inside_its_quotes(box):
    box.prompt()
    box.tool_write('a".\nsecond line', "x\n")
    box.run("undo", "--yes")
    assert r'"a\".\nsecond line"' in told(box.prompt())


def test_the_real_client_passes_it_on_once_and_keeps_the_log_over_a_resume(box, client):
    client.play(write(box.project / "new.py", "x\n"), prompt="Add a cache")
    box.run("restore", "--yes")
    model = client.play(bash("ls"), flags=["--continue"])
    assert 'took back changes that you made for the prompt "Add a cache", in "new.py"' in model.after(0)
    assert model.everything().count("took back") == 1
    assert [(card["tool"], card["prompt"]) for card in box.log()] == [("Write", "Add a cache"), ("restore", None)]


def test_the_real_client_passes_it_on_in_mid_turn_unless_the_agent_ran_it(box, client):
    def person_undoes():
        box.run("undo", "--yes")
        return bash("ls")

    own_undo = bash(f"{PYTHON} {MODULE} undo --yes")
    model = client.play(write(box.project / "a", "x\n"), person_undoes, write(box.project / "b", "x\n"), own_undo)
    assert ["took back" in model.after(number) for number in range(5)] == [False, False, True, False, False]
    assert box.tree() == {}


def test_going_back_in_time_tells_what_returns_apart_from_what_goes(box, worked):
    box.run("undo", "old.py", "--yes")
    box.sql("UPDATE change SET time = time - 7200 WHERE id NOT IN (SELECT change FROM reversal)")
    box.prompt("Later")
    box.tool_write("later.py", "x\n")
    box.restore("--at", "1h")
    returned, gone = told(box.prompt()).splitlines()
    assert "there again" in returned and "old.py" in returned and "later.py" not in returned
    assert '"Later"' in gone and "old.py" not in gone
