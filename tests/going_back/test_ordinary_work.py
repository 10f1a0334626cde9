"""One restore takes back the whole prompt, and nothing of the person's, on a day with formatters and servers."""

import pytest

CODE = "".join(f"value_{number} = compute({number})\n" for number in range(20))


@pytest.fixture(autouse=True)
def project(box):
    box.commit({"src/a.py": CODE, "src/b.py": "b = 'b'\n", ".gitignore": ".venv/\n.env\n*.log\n"})
    box.prompt("build it")


def state(box):
    return box.picture(), box.git_state(), box.git("status", "--short", "--branch")


def persons(box, script, command="npm test"):
    """The person does something well into a command."""
    box.tool_script(script, after=3, command=command)


@pytest.mark.parametrize("command", ["pytest && ruff format", "npm test && npm run lint:fix", "make test fmt"])
def test_a_late_formatter_goes_back_with_the_edits_of_its_prompt(box, command):
    before = state(box)
    box.tool_edit("src/a.py", "value_3 = compute(3)", "import z, a")
    box.tool_script("sed -i 's/import z, a/import a\\nimport z/' src/a.py", after=3, command=command)
    box.restore()
    assert state(box) == before


def test_a_formatter_is_no_sure_author_in_a_file_that_the_prompt_has_not_changed(box):
    persons(box, "echo mine >> src/a.py", "pytest && ruff format")
    box.restore(status=1)
    assert "mine" in box.read("src/a.py")


@pytest.mark.parametrize("script", ["rm -r src", """echo 'b = ( "b", );' | tr -d '(),' > src/b.py"""])
def test_an_uncertain_deletion_or_change_of_layout_goes_back_unasked(box, script):
    before = state(box)
    box.tool_script(script, after=3)
    assert box.log()[0]["uncertain"]
    box.restore()
    assert state(box) == before


def test_neither_half_of_an_uncertain_rename_goes_back(box):
    persons(box, "mv src lib")
    before = state(box)
    box.restore(status=1)
    assert state(box) == before


def test_both_halves_of_a_sure_rename_go_back_whatever_is_written_beside_the_old_name_later(box):
    call = box.begin("Bash", {"command": "./move && npm test"})
    box.shell("mv src/a.py moved.py")
    box.wait(3)
    box.write("src/mine", "mine\n")
    call.end()
    box.restore(status=1)
    assert box.read("src/a.py") == CODE and not (box.project / "moved.py").exists()


def test_an_uncertain_change_holds_back_only_its_own_lines_and_the_model_is_told(box):
    box.tool_edit("src/a.py", "compute(3)", "three")
    box.tool_edit("src/a.py", "compute(15)", "fifteen")
    persons(box, "sed -i s/fifteen/mine/ src/a.py")
    box.restore(status=1)
    assert box.read("src/a.py") == CODE.replace("compute(15)", "mine")
    assert 'stays in "src/a.py"' in box.prompt()["additionalContext"]
    box.restore("--include-uncertain")
    assert box.read("src/a.py") == CODE


def test_a_server_casts_no_doubt_on_a_commands_own_writes(box):
    before = state(box)
    box.start_server()
    box.tool_script("sed -i s/b/c/ src/b.py", command='for f in $(./list); do sed -i s/b/c/ "$f"; done')
    box.restore()
    assert state(box) == before


def test_what_a_background_command_surely_writes_is_its_own_once(box):
    call = box.begin("Bash", {"command": "./build > out.txt && npm run dev", "run_in_background": True})
    call.end({"backgroundTaskId": "b1"})
    box.wait(5)
    box.write("out.txt", "built\n")
    box.tool_script("true")
    box.write("out.txt", "built, and mended by hand\n")
    box.send("Stop", background_tasks=[{"id": "b1"}])
    assert [(card["tool"], card["uncertain"]) for card in box.log()] == [("Bash", False), ("you", True)]


def test_what_changed_beside_only_a_server_goes_back_only_by_name(box):
    box.tool_write("made", "made\n")
    box.start_server()
    box.wait(5)
    box.write("mine", "mine\n")
    assert "probably by you" in str(box.restore("--include-uncertain")["notes"]) and box.read("mine")
    assert "npm run dev" not in box.run("log").out
    box.restore("mine")
    assert not (box.project / "mine").exists()


def test_git_fetch_makes_no_commit_branch_or_stash(box):
    box.shell("git worktree add -q ../other")
    box.tool_write("made", "made\n")
    theirs = "echo mine > src/b.py; git commit -qam mine; cd ../other; git branch idea; echo x > src/b.py; git stash -q"
    persons(box, theirs, "git fetch && npm test")
    before = box.git_state()
    box.restore(status=1)
    assert box.git_state() == before and not (box.project / "made").exists()


def test_a_commit_explains_no_change_to_another_work_trees_branch(box):
    box.shell("git worktree add -q ../other")
    call = box.begin("Bash", {"command": "git commit --allow-empty -m agent && npm test"})
    box.wait(3)
    box.shell("git commit -q --allow-empty -m agent; git -C ../other commit -q --allow-empty -m mine")
    call.end()
    box.restore(status=1)
    assert sorted(box.git("log", "--all", "--format=%s").split()) == ["commit", "mine"]


@pytest.mark.parametrize(
    "command",
    ["find . -type d -empty -delete", "rm -f src/*.py", "rm -rf src", "git checkout -- src", "sed -i s/x/y/ src/*"],
)
def test_a_deletion_or_an_edit_in_place_creates_no_file(box, command):
    persons(box, "echo mine > src/new.py", f"{command}; npm test")
    box.restore(status=1)
    assert box.read("src/new.py") == "mine\n"


def test_renaming_the_present_branch_is_no_reading(box):
    before = state(box)
    box.tool_bash("git branch -m trunk")
    box.restore()
    assert state(box) == before


def test_the_person_answers_file_by_file_and_is_not_asked_again(box):
    persons(box, "echo mine > mine; echo made > made")
    box.run("restore", stdin="f\ny\nm\n")
    assert box.read("mine") == "mine\n" and not (box.project / "made").exists()
    box.run("undo", box.log()[-1]["id"], "--yes")
    box.restore()
    assert box.read("mine") == "mine\n" and not (box.project / "made").exists()


def test_what_was_never_kept_is_named_to_both(box):
    box.fill({".venv/pyvenv.cfg": "x", ".venv/lib/x.py": "x", ".env": "KEY=made-up\n"})
    box.prompt()
    box.tool_bash("rm -rf .venv")
    assert ".venv was deleted and never kept" in box.run("restore", "--yes", status=1).err
    box.tool_bash("rm -r .env .git src/b.py")
    assert ".venv was deleted and never kept" in str(box.restore()["notes"])
    note = box.prompt()["additionalContext"]
    assert '".venv" was deleted' in note and 'in "src/b.py".' in note


def test_utf_16_is_named_as_the_cause(box):
    box.write("wide.txt", CODE.encode("utf-16"))
    box.prompt()
    box.tool_write("wide.txt", CODE.replace("compute(1)", "one").encode("utf-16"))
    box.write("wide.txt", (CODE.replace("compute(1)", "one") + "mine\n").encode("utf-16"))
    assert "UTF-16" in box.restore(status=1)["left"][0]["reason"]
