"""What a Bash command changed."""

import os
import time

import pytest
from sandbox import changed_lines

NO_GIT = "hooks.Job = None"


def seen(box, *arguments):
    cards = box.log(*arguments)
    return [(os.path.relpath(card["path"], box.project), card["kind"], *changed_lines(card)) for card in cards]


def test_named_files_outside_git(box):
    for name in ("a.txt", "b.txt", "dir/c.md", "old/d.md"):
        box.write(name, "one\n")
    box.tool_bash("sed -i s/one/1/ *.txt && echo new > e && rm -r dir && mv old new\necho second line")
    assert seen(box) == [
        ("a.txt", "modified", "-one", "+1"),
        ("b.txt", "modified", "-one", "+1"),
        ("e", "created", "+new"),
        ("new/d.md", "created", "+one"),
        ("dir/c.md", "deleted", "-one"),
        ("old/d.md", "deleted", "-one"),
    ]
    assert {(card["tool"], card["command"][-9:], card["uncertain"]) for card in box.log()} == {
        ("Bash", "old new …", False)
    }


def test_a_file_that_the_session_edited_is_watched_without_being_named(box):
    box.write("fix", "echo two >> a.txt")
    box.tool_write("a.txt", "one\n")
    box.tool_bash("sh fix")
    assert seen(box)[1:] == [("a.txt", "modified", "+two")]


SCRIPT = 'for f in clean dirty staged untracked ignored \'é "x\'; do echo more >> "$f"; done; rm gone; echo n > new'


@pytest.mark.parametrize("ending", ["", "; exit 1", "; git add -A; git -c user.name=a -c user.email=a@b commit -qm x"])
def test_in_a_repository_any_file_with_its_true_before(box, ending):
    box.commit(
        {**dict.fromkeys(["clean", "dirty", "staged", "gone", "same", 'é "x'], "old\n"), ".gitignore": "ignored"}
    )
    for name in ("dirty", "staged", "untracked", "ignored", "same"):
        box.write(name, "old\nmine\n")
    box.git("add", "staged")
    box.tool_bash(f"sh {box.write(box.root / 'script', SCRIPT + ending)}")
    more = [(name, "modified", "+more") for name in ("clean", "dirty", "staged", "untracked", 'é "x')]
    assert sorted(seen(box)) == sorted([*more, ("new", "created", "+n"), ("gone", "deleted", "-old")])


def test_discarding_uncommitted_work_is_a_change(box):
    box.commit({"a": "old\n"})
    box.write("a", "mine\n")
    box.tool_bash("git reset -q --hard")
    assert seen(box) == [("a", "modified", "-mine", "+old")]


def test_the_before_is_what_was_on_disk_when_git_converts_endings(box):
    box.commit({".gitattributes": "*.txt text eol=crlf", "a.txt": "one\r\ntwo\r\n"})
    box.tool_bash("f=$(echo a.txt); sed -i s/two/2/ $f")
    assert seen(box) == [("a.txt", "modified", "-two\r", "+2\r")]


def test_a_file_that_stops_being_ignored_is_not_called_created(box):
    box.commit({".gitignore": "old\n", "old": "text\n"})
    time.sleep(0.05)
    box.tool_bash("rm .gitignore")
    assert seen(box) == [(".gitignore", "deleted", "-old")]


def test_a_name_that_is_not_utf8_and_a_symlink(box):
    box.commit({"target": "one\n"})
    box.tool_bash("ln -s target link; printf 'x\\n' > $(printf 'caf\\351')")
    box.tool_bash("echo two >> link")
    assert seen(box) == [("caf\udce9", "created", "+x"), ("link", "created", "+target"), ("target", "modified", "+two")]


def test_paths_are_resolved_from_where_the_command_began(box):
    box.write("sub/a", "one\n")
    call = box.begin("Bash", {"command": "cd sub && echo two >> a"})
    box.write("sub/a", "one\ntwo\n")
    call.fields["cwd"] = str(box.project / "sub")
    call.end()
    assert seen(box) == [("sub/a", "modified", "+two")]


def test_a_command_that_only_reads_costs_no_checkpoint(box):
    box.commit({"a": "one\n"})
    for name in ("PreToolUse", "PostToolUse"):
        box.send(name, "Bash", tool_input={"command": "cat a | grep x; git status"}, prelude=NO_GIT)
    assert not box.cache.exists()


def test_a_checkpoint_never_touches_the_index_or_runs_a_monitor(box):
    box.commit({"a": "one\n", "b": "one\n"})
    box.git("config", "core.fsmonitor", f"touch {box.root}/ran")
    os.utime(box.project / "b", (0, 0))
    index = (box.project / ".git/index").stat()
    box.tool_bash("echo two >> $(echo a)")
    assert (box.project / ".git/index").stat().st_mtime_ns == index.st_mtime_ns and not (box.root / "ran").exists()
    assert seen(box) == [("a", "modified", "+two")]


def test_a_damaged_repository_is_watched_like_a_plain_folder(rough_box):
    box = rough_box
    box.commit({"a": "one\n"})
    box.write(".git/index", "damaged")
    box.tool_script("echo two >> a")
    assert seen(box) == [("a", "modified", "+two")]


def test_a_git_that_hangs_holds_up_no_checkpoint(box):
    box.commit()
    box.write(box.root / "bin/git", "#!/bin/sh\nsleep 600").chmod(0o755)
    slow = {"env": {"PATH": f"{box.root}/bin:/usr/bin"}, "prelude": "hooks.GIT_SECONDS = 0.1"}
    box.configure(budget={"mode": "off"})
    box.send("PreToolUse", "Bash", tool_input={"command": "make"}, **slow)
    box.write("a", "new\n")
    box.send("PostToolUse", "Bash", tool_input={"command": "make"}, **slow)
    assert seen(box) == [("a", "created", "+new")]


def test_a_branch_switch_is_one_card(box):
    box.commit({f"f{number}": "main\n" for number in range(5)})
    box.git("checkout", "-qb", "other")
    box.commit({f"f{number}": "other\n" for number in range(5)})
    box.tool_bash("git checkout -q main")
    assert [card["notes"] for card in box.log()] == [["switched from other to main: 5 files changed"]]
    box.undo()
    assert box.read("f0") == "other\n"


@pytest.mark.parametrize("count, cards", [(100, 100), (101, 1)])
def test_very_many_changes_are_one_card(box, count, cards):
    box.commit({f"src/{number}": f"{number}\n" for number in range(count)})
    before = box.tree()
    box.tool_bash("rm -r $(echo src)")
    assert len(box.log()) == cards and (cards > 1 or f"{count:,} files changed" in box.log()[0]["notes"][0])
    box.run("undo", "--yes", *["--turn"] * (cards > 1))
    assert box.tree() == before and len(box.log()) == cards * 2


def test_an_interrupted_command_is_recorded_at_the_next_prompt(box):
    box.begin("Bash", {"command": "echo one > a; sleep 100"})
    box.write("a", "one\n")
    box.prompt()
    assert seen(box) == [("a", "created", "+one")] and not box.log()[0]["uncertain"]


def test_a_late_write_is_uncertain_unless_the_command_surely_makes_it(box):
    box.commit({"a": "one\n", "b": "one\n"})
    call = box.begin("Bash", {"command": "sed -i s/one/1/ a && pytest b"})
    box.wait(3)
    box.fill({"a": "1\n", "b": "1\nmine\n"})
    call.end()
    assert [card["uncertain"] for card in box.log()] == [False, True]
    assert "uncertain: it was written well after" in box.run("log").out


def test_overlapping_commands_and_edits_record_each_change_once(box):
    box.commit({"a": "0\n", "b": "0\n"})
    slow = box.begin("Bash", {"command": "make"}, agent_id="helper")
    box.write("a", "1\n")
    box.tool_edit("a", "1", "2")
    box.tool_bash("echo 1 > b")
    box.write("a", "3\n")
    slow.end()
    assert [(card["tool"], card["command"], card["uncertain"], *changed_lines(card)) for card in box.log()] == [
        ("Bash", "make", False, "-0", "+1"),
        ("Edit", None, False, "-1", "+2"),
        ("Bash", "echo 1 > b", False, "-0", "+1"),
        ("Bash", "make", False, "-2", "+3"),
    ]


@pytest.mark.parametrize("command", ["make watch", "sleep 100"])
@pytest.mark.parametrize("ending", ["notification", "stop"])
def test_changes_are_uncertain_just_while_a_background_command_runs(box, command, ending):
    box.begin("Bash", {"command": command, "run_in_background": True}).end({"backgroundTaskId": "b1"}).batch()
    box.send("Stop", background_tasks=[{"id": "b1"}])
    box.tool_bash("echo 1 > named")
    box.shell("sleep 0.05; echo 1 > a")
    box.prompt("<task-notification>\n<task-id>b1</task-id>") if ending == "notification" else box.send("Stop")
    box.shell("sleep 0.05; echo 2 > a")
    box.send("Stop")
    assert [card["uncertain"] for card in box.log()] == [False, True]


def test_a_background_commands_own_writes_are_recorded(box):
    box.commit()
    box.begin("Bash", {"command": "make", "run_in_background": True}).end({"backgroundTaskId": "b1"}).batch()
    box.write("out", "built\n")
    box.send("Stop", background_tasks=[{"id": "b1"}])
    assert [(card["command"], card["kind"], card["uncertain"]) for card in box.log()] == [(None, "created", True)]


def test_secrets_reach_neither_the_label_nor_the_store(box):
    box.commit({"tracked.pem": "hunter2\n", "script": "echo $TOKEN | tee -a tracked.pem x.key"})
    box.write("x.key", "hunter2\n")
    box.tool_bash("echo A=hunter2 >> .env")
    box.tool_bash("TOKEN=hunter2 sh script")
    assert seen(box) == [(".env", "secret"), ("tracked.pem", "secret"), ("x.key", "secret")]
    assert b"hunter2" not in box.stored()


def test_committing_to_a_new_branch_changes_no_file(box):
    box.commit({"a": "one\n"})
    box.write("a", "two\n")
    box.tool_bash("git checkout -qb work && git -c user.name=a -c user.email=a@b commit -qam x")
    assert box.log() == []


def test_an_old_file_behind_a_new_link_is_not_called_created(box):
    box.write("old/a.txt", "one\n")
    box.tool_bash("ln -s old new && sed -i s/one/1/ new/*.txt")
    assert ("old/a.txt", "created", "+1") not in seen(box) and ("new", "created", "+old") in seen(box)


def test_a_change_that_is_committed_to_a_new_branch_is_no_switch(box):
    box.commit({"a": "one\n", "script": "echo two >> a"})
    box.tool_bash("git checkout -qb work && sh script && git -c user.name=a -c user.email=a@b commit -qam x")
    assert seen(box) == [("a", "modified", "+two")]


def test_nothing_old_is_called_created_when_globs_match_too_many_or_a_nested_repository_goes(box):
    box.commit({f"{folder}/{number:03}.txt": "x\n" for folder in "ab" for number in range(300)})
    box.git("init", "-q", "vendor")
    box.write("vendor/mine", "x\n")
    box.tool_bash("rm a/000.txt; sed -i s/y/z/ a/*.txt b/*.txt; rm -rf $(echo vendor/.git)")
    assert [card[:2] for card in seen(box) if card[0] != "."] == [("a/000.txt", "deleted")]


def test_a_file_moved_from_who_knows_where_is_uncertain(box):
    box.write(box.home / "only-copy", "x\n")
    box.tool_script("mv ../home/only-copy here", command='mv "$(./latest-download)" here')
    assert "only copy" in box.run("undo", "--yes", status=1).err and box.read("here") == "x\n"


def test_another_sessions_edit_is_not_taken_for_the_commands(box):
    box.commit({"a": "one\n"})
    call = box.begin("Bash", {"command": "make"})
    box.tool_edit("a", "one", "two", session_id="another")
    call.end()
    assert [(card["tool"], card["uncertain"]) for card in box.log()] == [("Edit", False)]


@pytest.mark.parametrize(
    "command",
    [
        "sed -i.bak s/A/B/ .npmrc",
        "cp .npmrc notes && make -v",
        "mv .npmrc old",
        "echo B=1 >> .env",
        "for f in $(echo .npmrc); do echo DB=hunter2 >> $f; done",
    ],
)
def test_a_secret_stays_one_under_another_name(box, command):
    box.commit({".gitignore": "conf/"})
    box.write(".npmrc", "A=hunter2\n")
    (box.project / ".env").symlink_to(box.write("conf/dev.txt", "A=hunter2\n"))
    box.tool_bash(command)
    box.tool_bash("make -v")
    assert {card["kind"] for card in box.log()} == {"secret"} and b"hunter2" not in box.stored()


@pytest.mark.parametrize(
    "command",
    [
        "sh script --password hunter2",
        "sh script postgres://me:hunter2@localhost/db",
        "sed -i s/KEY=old/KEY=hunter2/ .env",
        "python3 - <<'EOF'\nopen('.env', 'w').write('KEY=hunter2')\nEOF",
        "cp ~/.docker/config.json .",
        "cp ~/.docker/config.json script folder/",
        "cp -r ~/.docker backup",
        "mv .en? saved",
        "sed -i.1 s/old/new/ secrets.yaml",
        "sed -i s/old/new/ folder/dev",
    ],
)
def test_no_file_of_ours_holds_a_secret_that_a_command_handles(box, command):
    box.commit({"script": "", "folder/keep": ""})
    for name in (".env", "secrets.yaml", "folder/dev", box.home / ".docker/config.json"):
        box.write(name, "KEY=old hunter2\n")
    (box.project / ".env.local").symlink_to("folder/dev")
    call = box.begin("Bash", {"command": command})
    assert b"hunter2" not in box.stored() and box.spawn(["bash", "-c", command]).returncode == 0
    call.end()
    assert b"hunter2" not in box.stored() and "hunter2" not in box.run("log").out


def test_a_file_that_only_a_later_line_names_is_seen_outside_git(box):
    box.tool_bash("true\nmkdir d; echo new | tee a d/b")
    assert seen(box) == [("a", "created", "+new"), ("d/b", "created", "+new")]


@pytest.mark.parametrize("script", ["git rm -q a.bat", "echo new > a.bat; git add -A"])
def test_a_file_that_git_checks_out_with_crlf_is_restored_so_after_staging(box, script):
    box.commit({".gitattributes": "*.bat text eol=crlf\n", "a.bat": "one\r\ntwo\r\n", "script": script})
    box.tool_bash("sh script")
    box.run("undo", "--yes")
    assert box.read("a.bat") == "one\r\ntwo\r\n"


@pytest.mark.parametrize("change", ["go+w", "a+rx"])
def test_a_recursive_chmod_is_undone_to_the_true_modes(box, change):
    box.write("d/e/private", "x\n").chmod(0o600)
    box.commit()
    before = box.tree()
    box.tool_bash(f"chmod -R {change} d")
    box.run("undo", "--yes")
    assert box.tree() == before


def test_a_call_with_no_checkpoint_before_it_says_so_and_the_next_one_works(box):
    box.commit({"a": "one\n"})
    call = box.begin("Bash", {"command": "make"})
    box.sql("DELETE FROM project")
    box.sql("DELETE FROM file")
    box.write("a", "two\n")
    call.end()
    box.tool_bash("echo three > a")
    assert seen(box) == [(".", "error"), ("a", "modified", "-two", "+three")]
    assert "cannot be undone" in box.run("undo", box.log()[0]["id"], "--yes", status=1).err
