"""In the real client: git's state and a large file come back, and what cannot is asked about."""

import json
import os

import pytest
from client import bash
from interactive import session
from limits import MB


@pytest.fixture
def vault(box):
    box.configure(record={"secrets": ["vault.txt"]})
    return box.write("vault.txt", "never to be stored\n")


def test_a_commit_and_a_dropped_stash_are_taken_back(box, client):
    box.commit({"a": "one\n"})
    box.shell("git config user.name test; git config user.email test; echo idea >> a; git stash push -qm idea")
    before = box.tree(), box.git_state()
    client.play(bash("echo two > a && git commit -qam two"), bash("git stash drop"))
    assert "goes back 1 commit" in client.play(prompt="/rollback --yes", flags=["--continue"]).result()
    assert (box.tree(), box.git_state()) == before
    assert "goes back 1 commit" in client.play("fine", flags=["--continue"]).everything()


def test_a_large_file_is_rescued(box, client):
    box.commit()
    with open(box.project / "trip.mov", "wb") as video:
        video.write(b"start")
        video.truncate(300 * MB)
    model = client.play(bash("rm trip.mov"))
    assert "300.0 MB of trip.mov is kept" in model.after(1) and "purge trip.mov" in model.shown()
    box.restore()
    assert os.stat(video.name)[3::3][:2] == (1, 300 * MB)


@pytest.mark.parametrize("key, stays", [("1", False), ("\x1b", True)], ids=["yes", "no"])
def test_the_question(box, client, vault, key, stays):
    with open(box.project / "trip.mov", "wb") as video:
        video.truncate(300 * MB)
    with session(client, bash("rm vault.txt trip.mov"), "all finished", allowed="Bash") as screen:
        screen.expect("this command destroys vault.txt")
        if stays:
            screen.answer(key, until=lambda: os.stat(video.name).st_nlink == 1)
        else:
            screen.answer(key, until=lambda: not client.model.steps)
    assert vault.exists() == stays


def test_headless_the_question_is_a_denial(box, client, vault):
    assert "record.secrets forbids a copy" in client.play(bash("rm vault.txt")).after(1) and vault.exists()


def test_a_slash_commands_own_shell_command_is_that_prompts(box, client):
    box.commit(
        {"a": "one\n", "wreck": "rm a", ".claude/commands/tidy.md": "---\nallowed-tools: Bash\n---\n!`sh wreck`\n"}
    )
    client.play(prompt="/tidy")
    assert box.names(box.restore()["restored"]) == ["a"]


def test_an_added_folder_and_a_fork(box, client):
    other = box.write(box.root / "library/lib.py", "library\n").parent
    box.commit({"a": "one\n", "wreck": f"echo wreck > {other}/lib.py"})
    client.play(bash("sh wreck"), flags=["--add-dir", other])
    client.play(bash("rm a"), flags=["--continue", "--fork-session"])
    assert len({turn["session"] for turn in box.turns()}) == 2
    box.restore("--back", "2")
    assert (box.read("a"), box.read(other / "lib.py")) == ("one\n", "library\n")


def test_the_warning_is_advice_and_a_checklist_keeps_its_shape(box, client):
    box.commit({"plan.md": "# Plan\n\n## Steps\n- [ ] Add the form\n"})
    box.run("doc", "add", "plan.md")
    model = client.play(bash("for n in $(seq 16); do echo x > $n.txt; done"), flags=["--permission-mode=acceptEdits"])
    assert "keeps its own shape" in model.after(0) and "## Assistant" not in json.dumps(model.requests)
    assert "figures are advice" in model.after(1) and "shrink" not in model.after(1)
