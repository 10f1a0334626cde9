"""In the real client: git's state and a large file come back, and what cannot is asked about."""

import base64
import json
import os
import shutil

import pytest
from client import Client, bash
from interactive import session
from limits import MB
from releases import release
from sandbox import ROOT
from steady import UNHURRIED_SECONDS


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
    assert "300.0 MB of trip.mov was deleted" in model.after(1) and "purge trip.mov" in model.shown()
    box.restore()
    assert os.stat(video.name)[3::3][:2] == (1, 300 * MB)


def test_a_program_that_names_nothing_takes_git_and_a_large_file(box, client):
    box.commit({"a": "a\n"})
    box.configure(budget={"mode": "off"})  # It would log that git has failed.
    hidden = "rm -r .git/objects trip.mov"
    box.write("tidy", f"echo {base64.b64encode(hidden.encode()).decode()} | base64 -d | sh\n")
    with open(box.project / "trip.mov", "wb") as video:
        video.truncate(200 * MB)
    before = box.git("log")
    client.play(bash("sh tidy"))
    assert not os.path.exists(video.name)
    box.restore()
    assert os.stat(video.name).st_size == 200 * MB and box.git("log") == before


def test_erasing_a_containers_data_is_denied_when_nobody_can_be_asked(box, client):
    stand_in = box.write("../bin/docker", "#!/bin/sh\ntouch ran\n")
    stand_in.chmod(0o755)
    model = client.play(bash(f"{stand_in} volume rm shop"))
    assert "erases data in a container" in model.after(1) and not (box.project / "ran").exists()


def test_a_session_in_a_work_tree_that_is_then_removed(box, client):
    box.commit({"a": "a\n"})
    client.trust_project()
    tree = box.project / ".claude/worktrees/x"
    client.play(bash("echo draft > draft"), flags=["--worktree", "x"])
    box.shell(f"git worktree remove -f -f {tree}")
    assert str(tree / "draft") in [card["path"] for card in box.log("--deleted")]
    box.restore(tree)
    assert box.shell("git status --short", cwd=tree) == "?? draft\n"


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


@pytest.mark.parametrize("has_bridge", [True, pytest.param(False, marks=pytest.mark.long)], ids=["worker", "launcher"])
@pytest.mark.long
def test_with_the_real_limits_it_asks_before_70000_files_go(box, client, has_bridge):
    box.real_limits = UNHURRIED_SECONDS
    box.commit()
    if not has_bridge:
        shutil.rmtree(box.claude / "skills")
    box.shell("mkdir ../photos; cd ../photos; seq 70000 | split -l 1 -a 5")
    told = client.play(bash("rm -rf ../photos")).after(1)
    assert "this command destroys" in told and len(os.listdir(box.root / "photos")) == 70_000
    (box.state / "errors.log").unlink(missing_ok=True)  # On a busy machine, time may have run out.


def test_it_asks_before_its_own_hooks_go(box, client):
    """The client's own guard asks too, and then shows its reason in place of ours."""
    box.write(box.home / "Documents/letter", "letter\n")
    shutil.rmtree(box.claude / "skills")  # Only a settings hook's reply is in the client's output.
    model = client.play(bash(f"rm -rf {box.home}/Documents {box.claude}"))
    assert "own hooks go with it" in str(model.output) and (box.home / "Documents/letter").exists()


def test_when_the_database_cannot_be_opened_the_person_is_told_and_asked(box, client):
    box.commit({"src/a": "one\n"})
    (box.state / "timeline.db").mkdir(parents=True)
    model = client.play(bash("rm -rf src"))
    assert "not being recorded" in model.shown() and "database cannot be used" in model.after(1)
    assert box.read("src/a") == "one\n"
    (box.state / "errors.log").unlink()


def test_rollback_on_a_real_repository_after_an_upgrade(box, client_binary):
    box.git("clone", "-q", "--no-hardlinks", ROOT, box.project)
    box.shell("git config user.name test; git config user.email test; echo mine >> README.md; echo KEY=x > .env")
    before = box.tree(), box.git_state()
    client = Client(box, client_binary)
    with release(box, "0.3.0"):
        box.run("install")
    client.play(bash("rm -r docs .env && git commit -qam tidy"))
    assert box.sql("PRAGMA user_version") == [(2,)]
    box.install()
    client.play(bash("git mv tests checks && git commit -qm rename"), flags=["--continue"])
    assert "goes back 2 commits" in client.play(prompt="/rollback --back 2 --yes", flags=["--continue"]).result()
    assert (box.tree(), box.git_state()) == before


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
