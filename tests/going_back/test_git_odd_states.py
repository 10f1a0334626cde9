"""Exit 0 means that `git status` reads as it did. What cannot be put back exactly is left and named."""

import pytest

HISTORY = """
git init -q -b main; mkdir in out; echo base | tee in/a out/b c; git add .; git commit -qm base
git checkout -qb side; echo side | tee in/a 'né w' out/new > out/b; git add .; git commit -qm side
git checkout -q main; echo main > in/a; git commit -qam main
"""
RESOLVE = "echo both > in/a; git add -A"
STATES = {
    "merge, staged": ("git merge side", RESOLVE),
    "merge, committed": ("git merge side", f"{RESOLVE}; git commit -qm merged"),
    "merge, aborted": ("git merge side", "git merge --abort"),
    "rebase": ("git rebase side", f"{RESOLVE}; GIT_EDITOR=true git rebase --continue"),
    "cherry-pick": ("git cherry-pick side", f"{RESOLVE}; git commit -qm picked"),
    "stash": ("echo idea > in/a; git stash; echo more > in/a; git commit -am more; git stash pop", RESOLVE),
    "sparse": ("git sparse-checkout set in", "git merge -X ours --no-edit side"),
    "sparse index": ("git sparse-checkout set --sparse-index in", "git merge -X ours --no-edit side"),
    "sparse, removed": ("git sparse-checkout set in", "git rm -q --sparse out/b; git commit -qm gone"),
    "sparse, ended": ("git sparse-checkout set in", "git sparse-checkout disable"),
    "sparse, begun": ("true", "git sparse-checkout set in"),
    "skipped": ("git update-index --skip-worktree out/b; rm out/b", "git reset -q side"),
    "intent to add": ("echo new > new; : > empty; git add empty; git add -N new", "git add -A; git commit -qm all"),
    "upstream": (
        "git remote add o ../o; git fetch . main:refs/remotes/o/x; git branch -u o/x side",
        "git branch -D side",
    ),
    "address": ("git remote add o ../o", "git remote set-url o ../other"),
}
STATUS = "git status; git status --short; git branch -vv; git remote -v; git ls-files --stage -v; git stash list"


@pytest.fixture(autouse=True)
def project(box):
    box.shell(HISTORY)


def state(box):
    return box.picture(), box.shell(STATUS)


def reasons(outcome):
    return " ".join(left["reason"] for left in outcome["left"])


@pytest.mark.parametrize("name", STATES)
def test_the_state_comes_back_and_so_does_the_one_after_it(box, name):
    earlier, command = STATES[name]
    box.shell(f"set +e; {earlier}; true")
    before = state(box)
    box.prompt()
    box.tool_bash(command)
    after = state(box)
    key = box.restore()["id"]
    assert state(box) == before != after
    box.undo(key)
    assert state(box) == after


def test_a_rebase_that_has_come_back_can_be_finished(box):
    box.shell("! git rebase side")
    box.prompt()
    box.tool_bash("git rebase --abort")
    box.restore()
    box.shell(STATES["rebase"][1])
    assert box.git("log", "--format=%s", "main").split() == ["main", "side", "base"]


def test_staged_text_that_git_has_pruned_is_named(box):
    box.shell("echo staged > c; git add c; echo later > c")
    box.prompt()
    box.tool_bash("git reset -q")
    box.shell("git prune")
    assert "pruned" in reasons(box.restore(status=1))
    box.git("fsck")


def test_a_submodule_returns_to_its_commit(box):
    box.shell(
        "git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib lib; git commit -qm lib"
    )
    before = state(box), box.shell(STATUS, cwd=box.project / "lib")
    box.prompt()
    box.tool_bash("git -C lib checkout -q HEAD~1")
    assert "in lib, HEAD returns to main" in str(box.restore()["notes"])
    assert (state(box), box.shell(STATUS, cwd=box.project / "lib")) == before


def test_an_address_with_a_login_is_named_and_not_stored(box):
    box.git("remote", "add", "o", "https://me:made-up-4711@example.com/x")
    box.prompt()
    box.tool_bash("git remote set-url o ../other")
    assert "remote.o.url has changed" in reasons(box.restore(status=1)) and b"made-up-4711" not in box.stored()


def test_a_branch_that_was_pushed_from_a_shallow_clone_stays(box):
    box.shell(f"git clone -q --bare . ../origin; git clone -q --depth 1 file://{box.root}/origin ../shallow")
    box.project = box.root / "shallow"
    box.prompt()
    box.tool_bash("git checkout -qb topic; git commit -q --allow-empty -m work; git push -qu origin topic")
    assert "pushed" in reasons(box.restore(status=1))
    assert box.git("config", "branch.topic.remote") == "origin\n"


def test_if_a_ref_cannot_be_written_nothing_is(box):
    box.prompt()
    box.tool_bash("git branch aside; echo new > new; git add new; git commit -qm new")
    box.write(".git/refs/heads/main.lock", "")
    before = state(box)
    box.run("restore", "--yes", status=None)
    assert state(box) == before
