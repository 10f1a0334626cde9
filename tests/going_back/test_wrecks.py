"""Ways to wreck a tree. One `restore` brings each back, byte for byte, with modes and folders."""

import contextlib
import json
import shutil

import pytest
from sandbox import LONG, UNPRIVILEGED
from steady import UNHURRIED_SECONDS
from worker import served_by_worker

FILES = {
    ".gitignore": "*.local\nbuild/\n",
    "a.txt": "one\ntwo\n",
    "b.txt": "bee\n",
    "src/main.py": "print(1)\n",
    "src/deep/data.bin": b"\0\xff\r\n",
    "run.sh": "echo run\n",
}
UNCOMMITTED = """
    echo mine >> a.txt
    echo staged >> b.txt
    git add b.txt
    echo untracked > notes.md
    echo ignored > my.local
    chmod 600 my.local
    mkdir -p build/out empty/inside
    echo built > build/out/app.js
    chmod 750 empty
"""


@pytest.fixture
def project(box):
    box.fill(FILES)
    box.shell("chmod 755 run.sh; ln -s a.txt link; git init -qb main; git add -A; git commit -qm first")
    box.shell(UNCOMMITTED)


def comes_back(box, wreck, *flags):
    before = box.picture()
    box.prompt()
    wreck()
    box.send("Stop")
    after = box.picture()
    assert after != before
    outcome = box.restore(*flags)
    assert box.picture() == before
    box.undo(outcome["id"])
    assert box.picture() == after
    return outcome


@pytest.mark.parametrize("has_worker", [False, True], ids=["launcher", "worker"])
@pytest.mark.parametrize("script", ["rm -r src *.local", "git reset -q --hard; git clean -qfdx"][: 1 + LONG])
def test_with_the_real_limits_and_the_real_clock(box, project, script, has_worker):
    """On a machine so busy that time runs out, the wreck may stay. Then restore must say so."""
    box.real_limits = UNHURRIED_SECONDS
    box.has_real_clock = True
    before = box.picture()
    with served_by_worker(box) if has_worker else contextlib.nullcontext():
        box.prompt()
        box.tool_script(script).batch()
        box.send("Stop")
    outcome = box.restore("--include-uncertain", status=None)
    assert box.picture() == before or outcome["left"]


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    "script",
    [
        "git reset -q --hard",
        "git clean -qfdx",
        "git stash -qu",
        "git checkout -qf --orphan other; git rm -qrf .",
        "find . -mindepth 1 -maxdepth 1 ! -name .git -exec rm -rf {} +",
        "rm a.txt; mkdir a.txt; echo x > a.txt/inner; rm -r src; echo x > src",
        "rm link; mkdir link; echo x > link/inner; rm -r src; ln -s build src; ln -sf b.txt a.txt",
        "mv src lib; ln -s lib src",
        "mv a.txt x; mv b.txt a.txt; mv x b.txt",
        "mv my.local a.txt",
        "chmod -R go= .; chmod -x run.sh",
        "touch -r a.txt ../then; printf ONE | dd of=a.txt conv=notrunc status=none; touch -r ../then a.txt",
        "mkdir -p new/empty; echo x > $'new/caf\\351'; echo x > $'new/line\\nbreak'; echo x > ./-rf",
        long("git stash -qa"),
        long("rm link; echo x > link"),
        long("ln -sfn nowhere link"),
        long("rmdir empty/inside empty"),
        long("mv src x; mkdir src; mv x src/src"),
        long("rm -r build; echo x > build"),
        long("echo '*' > .gitignore; echo more >> notes.md; rm -r src"),
        long("rm .gitignore; echo more >> my.local"),
        long("ln a.txt hard; echo more >> hard"),
        long("rm a.txt; mkfifo a.txt; rm a.txt"),
    ],
)
def test_a_script_that_names_nothing(box, project, script):
    comes_back(box, lambda: box.tool_script(script))


@pytest.mark.parametrize(
    "command",
    ["git reset -q --hard && git clean -qfdx", "rm -rf *", long("git checkout -q -- ."), long("mv src/* . ; false")],
)
def test_a_command_as_the_agent_types_it(box, project, command):
    comes_back(box, lambda: box.tool_bash(command))


def test_a_forced_branch_switch_over_uncommitted_work(box):
    box.commit(FILES)
    box.shell("git checkout -qb other; git rm -qr src; echo theirs > notes.md; git add -A; git commit -qm other")
    box.shell("git checkout -q main;" + UNCOMMITTED)
    outcome = comes_back(box, lambda: box.tool_bash("git checkout -qf other"))
    assert "HEAD returns to main" in str(outcome)


def test_the_repository_goes_with_the_sources(box, project):
    outcome = comes_back(box, lambda: box.tool_bash("rm -rf .git src"))
    assert ".git is put back whole" in outcome["notes"][0]


def test_the_whole_project_goes(box, project):
    before = box.picture()
    box.prompt()
    call = box.begin("Bash", {"command": "npm run clean"})
    shutil.rmtree(box.project)
    box.run("PostToolUse", stdin=json.dumps(box.payload("PostToolUse", "Bash", **call.fields)), cwd=box.root)
    outcome = box.restore(cwd=box.root)
    assert box.git("log", "--oneline")
    assert str(box.project) in str(outcome["notes"])
    assert box.picture() == before


def test_outside_git(box):
    box.fill(FILES)
    comes_back(box, lambda: box.tool_script("rm -r src; echo more >> a.txt; mkdir -p x/y; echo new > x/y/z"))


def test_a_repository_is_made_in_the_same_turn(box):
    box.fill(FILES)

    def wreck():
        box.tool_script("rm -r src")
        box.tool_script("git init -q")
        box.tool_script("echo more >> a.txt")

    comes_back(box, wreck)


def test_in_a_submodule_and_a_nested_repository(box):
    library = "git init -q {0}; cd {0}; echo lib > lib.c; git add -A; git commit -qm lib; cd -"
    box.commit(FILES)
    box.shell(library.format("../library"))
    box.git("submodule", "add", "-q", "../library", "module")
    box.commit()
    box.shell(library.format("nested"))
    box.shell(library.format("build/ignored"))
    each = "for d in module nested build/ignored; do (cd $d; {}); done"
    box.shell(each.format("echo mine >> lib.c; echo mine > untracked"))
    comes_back(box, lambda: box.tool_script(each.format("git reset -q --hard; git clean -qfd")))


def test_the_agent_works_inside_a_nested_repository(box, project):
    box.shell("git init -q nested; echo mine > nested/file")
    box.env["CLAUDE_PROJECT_DIR"] = str(box.project)
    comes_back(box, lambda: box.tool_script("rm nested/file b.txt", cwd=str(box.project / "nested")))


def test_files_that_git_is_told_to_overlook(box):
    box.commit(FILES)
    box.git("update-index", "--assume-unchanged", "a.txt")
    box.git("update-index", "--skip-worktree", "b.txt")
    box.shell("echo mine | tee -a a.txt b.txt")
    comes_back(box, lambda: box.tool_script("echo wrecked | tee a.txt b.txt"))


CONVERSIONS = {
    "filter": (
        "git config filter.f.clean 'tr a-z A-Z'; git config filter.f.smudge cat; echo 'f filter=f' > .gitattributes",
        b"lower case\n",
    ),
    "utf-16": ("echo 'f working-tree-encoding=UTF-16' > .gitattributes", "text\n".encode("utf-16")),
    "autocrlf": ("git config core.autocrlf true", b"one\r\ntwo\nthree\r\n"),
}


@pytest.mark.parametrize("setup, content", CONVERSIONS.values(), ids=CONVERSIONS)
def test_a_file_whose_blob_differs_from_it(box, setup, content):
    box.shell("git init -q;" + setup)
    box.commit({"f": content})
    box.prompt()
    box.tool_script("rm f; git add -A")
    box.undo()
    assert (box.project / "f").read_bytes() == content


@pytest.mark.parametrize("tool", ["mcp__files__rewrite", "PowerShell", "ToolOfALaterClient"])
def test_any_other_tool(box, project, tool):
    comes_back(box, lambda: box.tool_script("rm -r src; echo more >> a.txt", tool))
    assert box.log()[0]["tool"] == tool


def test_a_slow_command_or_a_late_approval(box, project):
    def wreck():
        call = box.begin("Bash", {"command": "sed -i s/one/1/ a.txt && npm run format"})
        box.wait(3)
        box.shell("sed -i s/one/1/ a.txt; echo formatted > src/main.py")
        call.end()

    comes_back(box, wreck, "--include-uncertain")
    assert [card["uncertain"] for card in box.log()[:2]] == [False, True]


def test_beside_a_dev_server(box, project):
    def wreck():
        box.start_server()
        box.tool_script("rm -r src; echo more >> a.txt")

    comes_back(box, wreck, "--include-uncertain")


def test_a_secret_among_the_lost_files_holds_up_none_of_the_others(box, project):
    box.configure(record={"secrets": [".env"], "ask": False})
    before = box.picture()
    box.write(".env", "A=hunter2\n")
    box.prompt()
    call = box.tool_bash("git clean -qfdx")
    assert "cannot be brought back: .env" in call.result["systemMessage"]
    outcome = box.restore(status=1)
    assert box.picture() == before
    assert box.names(left["path"] for left in outcome["left"]) == [".env"]


@pytest.mark.parametrize("count", [150, long(3000)])
@pytest.mark.parametrize("script", ["rm -r many", "find many -type f -exec sed -i s/^/x/ {} +"])
def test_very_many_uncommitted_files(box, count, script):
    box.configure(budget={"mode": "off"})  # On a busy machine, counting so many may time out.
    box.commit()
    box.fill({f"many/{number % 30}/{number}": f"{number}\n" for number in range(count)})
    outcome = comes_back(box, lambda: box.tool_script(script))
    assert len(outcome["restored"]) == count


@pytest.mark.parametrize("script", ["chmod -R a-w .", "chmod 000 src", "echo x > src/new; chmod 500 src"])
def test_permissions_that_shut_the_person_out(box, project, script):
    box.prelude += UNPRIVILEGED
    before = box.picture()
    box.prompt()
    box.tool_script(script + " || true; chmod u+w .")
    box.restore()
    assert box.picture() == before


def test_a_file_that_was_written_in_a_read_only_folder_holds_up_no_other(box, project):
    box.prelude += UNPRIVILEGED
    (box.project / "src").chmod(0o555)
    box.prompt()
    box.tool_script("echo more | tee -a src/main.py b.txt")
    box.restore(status=None)
    assert box.read("b.txt") == "bee\nstaged\n"


def test_files_elsewhere_that_a_command_names(box, project):
    box.fill({box.home / "notes/a": "a\n", box.home / "notes/deep/b": "b\n", box.home / "notes.txt": "c\n"})
    box.prompt()
    before = box.picture(box.home / "notes")
    command = "rm -r {0}/notes; echo more >> {0}/notes.txt; echo new > {0}/new.txt"
    box.tool_script(command.format(box.home), command=command.format("~"))
    box.restore()
    assert box.picture(box.home / "notes") == before
    assert box.read(box.home / "notes.txt") == "c\n"
    assert not (box.home / "new.txt").exists()


def test_five_repositories_in_one_command(box):
    box.commit()
    box.write(box.root / "wreck", "echo wrecked > f")
    box.shell("for n in 1 2 3 4 5; do git init -q ../r$n; echo $n > ../r$n/f; done")
    box.prompt()
    box.tool_bash("; ".join(f"(cd ../r{number} && sh ../wreck)" for number in range(1, 6)))
    assert box.names(card["path"] for card in box.log()) == [f"../r{number}/f" for number in range(1, 6)]
    box.restore()
    assert box.shell("cat ../r?/f").split() == list("12345")


def test_five_repositories_under_a_plain_folder(box):
    box.shell("for n in 1 2 3 4 5; do git init -q r$n; echo $n > r$n/f; done")
    outcome = comes_back(box, lambda: box.tool_script("for d in r?; do git -C $d clean -qfd; done"))
    assert len(outcome["restored"]) == 5


def test_a_subagent_in_a_work_tree_of_its_own(box, project):
    tree = box.project / ".claude/worktrees/helper"
    box.env["CLAUDE_PROJECT_DIR"] = str(box.project)
    box.git("worktree", "add", "-q", tree)
    comes_back(box, lambda: box.tool_script(f"rm -r {tree}/src", cwd=str(tree), agent_id="helper"))


@pytest.mark.parametrize("in_git", [True, False])
def test_from_a_folder_inside_the_project(box, in_git):
    box.commit(FILES) if in_git else box.fill(FILES)
    before = box.picture()
    box.prompt()
    box.tool_script("rm a.txt src/main.py")
    box.restore(cwd=box.project / "src")
    assert box.picture() == before
