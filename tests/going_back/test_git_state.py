"""HEAD, branches, tags, the index and the stash go back with the files, never at the cost of the person's commits."""

import pytest

HISTORY = """
git init -q -b main; echo a > a; echo b > b; git add .; git commit -qm first; git tag v1; git tag -a v1.1 -m annotated
git checkout -qb feature; echo feature > f; git add f; git commit -qm feature; git checkout -q main
echo second >> a; git commit -qam second
for n in 1 2 3; do echo stash $n >> b; git stash push -qm "kept $n"; done
"""
UNCOMMITTED = "echo staged > staged; git add staged; echo mine >> b; echo draft > draft"
COMMANDS = [
    "echo new >> a; git commit -qam work",
    "echo new > new; git add -A",
    "echo new > new; git add -A; git commit -qm all; echo more >> new; git commit -qam more",
    "git commit -qm 'only a commit'",
    "git commit -q --amend -m reworded",
    "git reset -q",
    "git reset -q --hard HEAD~1",
    "git reset -q --soft HEAD~1",
    "git checkout -qb topic; echo new >> a; git commit -qam work",
    "git checkout -qf feature",
    "git checkout -q --detach",
    "git checkout -qf feature; git branch -D main",
    "git branch -D feature",
    "git branch -m feature feature/new",
    "git branch -m main trunk",
    "git tag -d v1 v1.1; git tag v2",
    "git stash clear",
    "git stash drop 'stash@{1}'",
    "git stash -u",
    "git checkout -q -- b; git stash pop",
    "git stash -q; git merge -q --no-edit feature",
    "git stash -q; git checkout -q feature; git rebase -q main",
    "git rm -q --cached a",
    "git mv a moved; git commit -qm moved",
    "git pack-refs --all; git branch -D feature",
]


@pytest.fixture(autouse=True)
def repository(box):
    box.shell(HISTORY)


def everything(box):
    return box.picture(), box.git_state()


def push(box):
    box.shell(f"git init -q --bare {box.root}/origin.git; git remote add origin {box.root}/origin.git")
    box.shell("git push -q origin main")


def reasons(outcome):
    return " ".join(left["reason"] for left in outcome["left"])


@pytest.mark.parametrize("command", COMMANDS)
def test_all_goes_back_and_that_can_be_undone(box, command):
    box.shell(UNCOMMITTED)
    before = everything(box)
    box.prompt()
    box.tool_bash(command)
    box.send("Stop")
    after = everything(box)
    key = box.restore()["id"]
    assert everything(box) == before != after
    box.undo(key)
    assert everything(box) == after


def test_a_script_that_commits(box):
    before = everything(box)
    box.prompt()
    box.tool_script("echo new >> a; git commit -qam release; git tag v2")
    box.restore()
    assert everything(box) == before


def test_the_first_commit_of_a_repository(box):
    box.shell("rm -rf .git; git init -q -b main")
    before = everything(box)
    box.prompt()
    box.tool_bash("git add -A; git commit -qm first")
    box.restore()
    assert everything(box) == before


def test_the_preview_the_outcome_and_the_model_are_told(box):
    box.prompt()
    box.tool_bash("echo new >> a; git commit -qam work")
    box.send("Stop")
    told = "branch main goes back 1 commit"
    assert told in box.run("restore", "--dry-run").out and told in box.run("restore", "--yes").out
    assert told in box.prompt()["additionalContext"]


def test_files_only_leaves_git_alone(box):
    files = box.picture()
    box.prompt()
    box.tool_bash("echo new >> a; git commit -qam work")
    state = box.git_state()
    box.restore("--files-only")
    assert everything(box) == (files, state)


@pytest.mark.parametrize(
    "later, reason",
    [
        (push, "pushed"),
        (lambda box: box.shell("echo mine >> b; git commit -qam mine"), "your own commits stay"),
        (lambda box: box.shell("git branch mine"), "built on"),
    ],
    ids=["pushed", "committed on top", "branched from"],
)
def test_history_that_others_rely_on_stays(box, later, reason):
    original = box.read("a")
    box.prompt()
    box.tool_bash("echo new >> a; git commit -qam work")
    box.send("Stop")
    later(box)
    state = box.git_state()
    outcome = box.restore(status=1)
    assert reason in reasons(outcome) and "git reset" not in str(outcome)
    assert (box.read("a"), box.git_state()) == (original, state)
    assert box.shell("git status --short") == " M a\n"


def test_the_persons_later_staging_and_stash_stay(box):
    box.prompt()
    box.tool_bash("echo new > new; git add new; git stash drop -q 'stash@{1}'")
    box.send("Stop")
    box.shell("echo later >> b; git stash push -qm later -- b; echo mine > mine; git add mine")
    box.restore()
    assert box.shell("git status --short") == "A  mine\n"
    assert box.shell("git stash list --format=%gs").replace("On main: ", "") == "later\nkept 3\nkept 2\nkept 1\n"


def test_a_merge_in_progress_is_left_and_its_way_out_is_named(box):
    box.shell("git checkout -q feature; echo clash >> a; git commit -qam clash; git checkout -q main")
    box.prompt()
    box.tool_bash("git merge feature")
    assert "git merge --abort" in reasons(box.restore(status=1))
    assert (box.project / ".git/MERGE_HEAD").exists()


def test_what_git_has_pruned_is_named(box):
    box.prompt()
    box.tool_bash("git branch -D feature")
    box.send("Stop")
    box.shell("git reflog expire --expire=now --all; git gc -q --prune=now")
    assert "pruned" in reasons(box.restore(status=1))


def test_on_a_branch_without_the_work_it_refuses_and_names_the_branch(box):
    box.shell("git checkout -q feature")
    box.prompt()
    box.tool_bash("echo new >> f; echo new > g; git add -A; git commit -qm work")
    box.send("Stop")
    box.shell("git checkout -q main")
    before = everything(box)
    assert "Switch to feature" in box.run("restore", "--yes", status=1).err
    assert everything(box) == before and not box.turns()[0]["undone"]
    box.shell("git checkout -q feature")
    box.restore()
    assert box.read("f") == "feature\n"


def test_a_pull_of_the_persons_while_the_agents_tests_run_stays(box):
    box.prompt("wreck")
    box.tool_bash("echo wreck > b")
    box.prompt("test")
    call = box.begin("Bash", {"command": "npm test"})
    box.wait(3)
    box.shell("git merge -q --no-edit feature")
    call.end()
    before = everything(box)
    outcome = box.restore(status=1)
    assert everything(box) == before
    assert "--include-uncertain" in str(outcome["notes"]) and "--back 2" in str(outcome["notes"])
    box.restore("--back", "2", status=1)
    assert (box.read("b"), box.read("f"), box.git_state()) == ("b\n", "feature\n", before[1])


@pytest.mark.parametrize(
    "setting",
    ["log.showSignature true", "color.ui always", "core.abbrev 4", "diff.noprefix true", "core.quotePath false"],
)
def test_settings_that_change_what_git_prints(box, setting):
    signer = box.write(box.root / "gpg", "#!/bin/sh\necho 'gpg: a signature' >&2\n")
    signer.chmod(0o755)
    signed = "git cat-file commit HEAD | sed '/^committer/a gpgsig -----BEGIN PGP SIGNATURE-----\\n x'"
    box.shell(f"git reset -q $({signed} | git hash-object -w -t commit --stdin)")
    box.shell("echo accent > é; git add é")
    before = everything(box)
    box.shell(f"git config gpg.program {signer}; git config {setting}")
    box.prompt()
    box.tool_bash("git commit -qm work; git stash drop -q; git checkout -q feature")
    assert "switched from main to feature" in box.log()[0]["notes"][0]
    box.restore()
    box.shell(f"git config --unset {setting.split()[0]}")
    assert everything(box) == before
