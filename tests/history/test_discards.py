"""When a command destroys uncommitted work of the person's or another session's, both are told."""

import shlex

import pytest

CODE = "".join(f"value_{number} = compute({number})\n" for number in range(10))
MINE = "my_own_line = 'written by hand'\n"


@pytest.fixture(autouse=True)
def project(box):
    box.commit({"src/a.py": CODE, "src/b.py": CODE, ".gitignore": "dist/\n"})
    box.fill({"src/a.py": CODE + MINE, "notes.md": "what I must remember\n", "dist/out": "built\n", "logo": b"\0logo"})
    box.prompt()


def told(box, *commands):
    """Return what the model hears at each step, and the person at the end."""
    heard = [box.tool_bash(command).batch().get("additionalContext", "") for command in commands]
    return "".join(heard), box.send("Stop").get("systemMessage", "")


@pytest.mark.parametrize(
    "command, name",
    [
        ("git checkout -- src", "src/a.py"),
        ("git reset -q --hard", "src/a.py"),
        ("git clean -qf notes.md", "notes.md"),
        ("echo other > notes.md", "notes.md"),
        ("rm logo", "logo"),
        ("git clean -qfdx", "logo"),
        ("echo 'git restore .' > ../tidy.sh; sh ../tidy.sh", "src/a.py"),
    ],
)
def test_both_are_told_and_the_command_brings_it_back(box, command, name):
    before = box.picture()
    model, person = told(box, command)
    assert f'the user wrote in "{name}"' in model and name in person and "\n" not in person
    box.prompt()
    box.run(*shlex.split(person.partition("back: ")[2])[2:], "--yes")
    assert box.picture() == before


def test_what_git_prunes_is_no_uncommitted_work(box):
    assert told(box, "git reflog expire --expire=now --all; git gc -q --prune=now") == ("", "")


def test_a_new_file_that_shares_a_line_does_not_hide_the_loss(box):
    box.write("notes.md", "what I must remember\nand more\nthe end\n")
    box.prompt()
    model, _ = told(box, "rm notes.md; echo 'the end' > other")
    assert "notes.md" in model and "renamed" not in box.run("log", "--stat").out


def test_ignored_files_are_named_only_beside_other_work(box):
    box.write("dist/data.csv", "1\n")
    box.prompt()
    assert told(box, "rm dist/out") == ("", "")
    box.prompt()
    assert all("dist/data.csv" in text for text in told(box, "git clean -qfdx"))


def test_work_that_was_stashed_counts_once_the_stash_is_dropped(box):
    model, person = told(box, "git stash -qu", "git stash drop")
    assert model.count("agentdoc") == 1 and "notes.md" in model and "src/a.py" in person


def test_another_sessions_work_counts(box):
    box.tool_edit("src/b.py", "compute(3)", "something_else()")
    box.session = "second"
    box.prompt()
    assert 'another session wrote in "src/b.py"' in told(box, "git checkout src/b.py")[0]


def test_a_forks_parent_is_no_other_session(box):
    box.tool_edit("src/b.py", "compute(3)", "something_else()")
    box.session = "fork"
    box.send("SessionStart", source="fork")
    box.prompt()
    assert told(box, "git checkout src/b.py") == ("", "")


def test_what_is_back_by_the_end_of_the_turn_is_not_told_to_the_person(box):
    model, person = told(box, "git checkout -- src", f"printf %s {shlex.quote(MINE)} >> src/a.py")
    assert model and not person


@pytest.mark.parametrize(
    "commands",
    [
        ["sed -i 's/by hand/by somebody/' src/a.py"],
        ["sed 's/my_own/your_own/' src/a.py > x; mv x src/a.py"],
        ["mv notes.md docs.md"],
        ["cat notes.md >> src/b.py; rm notes.md"],
        ["git stash -qu", "git stash pop -q"],
        ["git add -A; git commit -qm all; git rm -q notes.md logo"],
        ["git add -A; git commit -qm all", "git reset -q --hard HEAD~1"],
        ["git checkout -qb x; git commit -qam x; git checkout -q main"],
        ["rm -r dist src/b.py"],
        ["echo scratch work > tmp; echo more >> src/b.py", "rm tmp; git checkout src/b.py"],
    ],
)
def test_ordinary_work_is_silent(box, commands):
    assert told(box, *commands) == ("", "")
