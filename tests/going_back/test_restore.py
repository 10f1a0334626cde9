"""What `restore` selects, and the rules that hold for whatever it writes."""

import json
import os
import re
import time

import pytest
from terminal import Terminal

LINES = "".join(f"line {number}\n" for number in range(20))


@pytest.fixture
def pictures(box):
    """Play three prompts, and return the tree from before each and from after the last."""
    box.write("a", LINES)
    found = []
    for name in ("first", "second", "third"):
        found.append(box.picture())
        box.prompt(name)
        box.tool_script(f"echo {name} >> a; mkdir {name}; echo new > {name}/file")
    return [*found, box.picture()]


def left(box, outcome):
    return box.names(each["path"] for each in outcome["left"])


# Selecting


def test_each_restore_goes_one_prompt_further_back(box, pictures):
    for picture in reversed(pictures[:-1]):
        box.restore()
        assert box.picture() == picture
    assert box.restore(status=1)["code"] == "not-found"


def test_back_counts_only_the_prompts_that_changed_files(box, pictures):
    box.prompt("only a question")
    box.tool_script("true")
    box.restore("--back", 2)
    assert box.picture() == pictures[1]


def test_to_takes_an_id_as_turns_shows_it(box, pictures):
    box.restore("--to", box.turns()[-1]["id"])
    assert box.picture() == pictures[0]


def test_to_a_prompt_that_changed_nothing_takes_back_the_later_ones(box):
    box.prompt()
    box.tool_write("a", "stays\n")
    box.prompt()
    question = box.turn
    box.prompt()
    box.tool_write("b", "goes\n")
    box.restore("--to", question)
    assert list(box.picture()) == ["a"]


def test_wrong_usage_changes_nothing(box, pictures):
    wrong = [
        "--back 0",
        "--back 4",
        "--back x",
        "--to nothing",
        "--to turn",
        "--back 1 --to turn-1",
        "--session x",
        "b",
    ]
    for arguments in wrong:
        assert box.restore(*arguments.split(), status=1)["success"] is False
    assert box.picture() == pictures[-1]


def test_paths_limit_it_and_the_rest_can_follow(box, pictures):
    outcome = box.restore("--back", 2, "../a", "../third", cwd=box.project / "first")
    assert box.names(outcome["restored"]) == ["a", "third/file"]
    assert sorted(box.picture()) == ["a", "first", "first/file", "second", "second/file"]
    box.restore()
    assert box.picture() == pictures[1]


def test_one_file_of_a_deleted_folder_brings_back_the_folders_mode(box):
    box.shell("mkdir -m 700 d; echo a > d/a; echo b > d/b")
    before = box.picture()
    box.prompt()
    box.tool_script("rm -r d")
    box.restore("d/a")
    assert box.picture() == {name: before[name] for name in ("d", "d/a")}
    box.restore()
    assert box.picture() == before


def test_the_session_last_active_unless_another_is_named(box):
    for box.session in ("early-session", "late-session", "later-session"):
        box.prompt()
        box.tool_write(box.session, "new\n")
    assert box.names(box.restore()["restored"]) == ["later-session"]
    assert box.names(box.restore("--session", "early")["restored"]) == ["early-session"]


def test_work_goes_on_after_a_restore(box, pictures):
    box.restore()
    box.prompt("fourth")
    box.tool_script("echo fourth >> a")
    box.restore("--back", 2)
    assert box.picture() == pictures[1]


def test_the_rest_of_a_prompt_comes_before_an_earlier_prompt(box):
    box.commit({".gitignore": "*.local\n", "my.local": "mine\n", "a": "one\n"})
    box.prompt("keep this")
    box.tool_write("kept", "kept\n")
    before = box.picture()
    box.prompt("wreck")
    box.tool_script("rm my.local a")
    box.restore("a")
    box.restore()
    assert box.picture() == before


def test_after_one_hunk_was_undone(box):
    box.write("a", LINES)
    box.prompt()
    box.tool_script("sed -i 's/line 1$/one/; s/line 18/eighteen/' a")
    box.undo("a", "--hunk", 1)
    box.restore()
    assert box.read("a") == LINES


def test_a_prompt_typed_in_mid_turn_or_sent_by_the_client_starts_no_turn(box):
    box.prompt("work")
    box.tool_write("a", "one\n")
    box.send("UserPromptSubmit", prompt="and hurry")
    box.tool_write("b", "one\n")
    box.prompt("<task-notification>\n<task-id>b1</task-id>")
    box.tool_write("c", "one\n")
    box.restore()
    assert box.picture() == {}


# The preview and the question


def test_a_dry_run_names_the_prompts_and_changes_nothing(box, pictures):
    shown = box.run("restore", "--back", 2, "--dry-run", "--yes").out
    assert re.findall("❯ (.*)", shown) == ["second", "third"]
    assert "-second\n-third" in shown
    outcome = box.restore("--dry-run")
    assert (outcome["id"], box.names(outcome["restored"])) == (None, ["a", "third/file"])
    assert box.picture() == pictures[-1]


def test_without_a_yes_nothing_is_written(box, pictures):
    for answer in ("", "n\n", "c\n"):
        box.run("restore", stdin=answer, status=1)
    assert box.picture() == pictures[-1]
    outcome = json.loads(box.run("restore", "--json", stdin="y\n").out)
    assert outcome["restored"] == [str(box.project / "a"), str(box.project / "third/file")]
    assert outcome["left"] == []


@pytest.mark.parametrize("command", [["restore"], ["undo", "--turn"]], ids=" ".join)
@pytest.mark.parametrize("answer, remains", [("y", []), ("c", ["unsure"]), ("n", ["sure", "unsure"])])
def test_on_a_terminal_the_uncertain_can_be_left_out(box, command, answer, remains):
    box.prompt()
    box.tool_write("sure", "one\n")
    box.tool_script("echo one > unsure", after=3)
    with Terminal(box, box.argv(*command)) as terminal:
        terminal.wait_for("leave out")
        assert "uncertain: it was written well after" in terminal.text()
        terminal.type(answer + "\n")
        assert terminal.ends_restored() == bool(remains)
    assert sorted(box.picture()) == remains


@pytest.mark.parametrize("name", ["changed", "deleted", "created"])
def test_a_save_while_the_question_is_open_is_not_lost(box, name):
    box.fill({"changed": "one\n", "deleted": "one\n"})
    box.prompt()
    box.tool_script("echo two | tee changed created; rm deleted")
    with Terminal(box, box.argv("restore")) as terminal:
        terminal.wait_for("as shown?")
        box.write(name, "mine\n")
        terminal.type("y\n")
        assert terminal.ends_restored() == 1
    assert box.read(name) == "mine\n"


# The present is stored first


def test_a_restore_is_one_card_that_can_be_undone_and_made_again(box, pictures):
    cards = box.log()
    outcome = box.restore("--back", 3)
    assert [card["id"] for card in box.log()[len(cards) :]] == [outcome["id"]]
    box.undo(outcome["id"])
    assert box.picture() == pictures[-1]
    box.restore("--back", 2)
    assert box.picture() == pictures[1]


def test_the_printed_command_reverses_it(box, pictures):
    printed = re.search(r"To reverse this: (.*)", box.run("restore", "--yes").out)[1]
    box.run(*printed.split(), "--yes")
    assert box.picture() == pictures[-1]


def test_nothing_is_written_if_the_present_cannot_be_stored(box):
    box.write("a", LINES)
    box.prompt()
    box.tool_edit("a", "line 1\n", "one\n")
    box.write("a", "mine\n")
    full = """
def audit(event, arguments):
    if event in ("open", "os.link") and "/.cache/" in str(arguments) and ".agentdoc-" in str(arguments):
        raise OSError(28, "No space left on device")
sys.addaudithook(audit)
"""
    box.restore("--force", status=3, prelude=full)
    assert box.read("a") == "mine\n"


# What is not stored, or was not covered, is never destroyed


@pytest.mark.parametrize(
    "script", ["echo A=1 > .env", "head -c 6000000 /dev/zero > new", "head -c 6000000 /dev/zero > a"]
)
def test_a_secret_or_a_large_file_is_stored_before_it_goes(box, script):
    box.write("a", "one\n")
    before = box.picture()
    box.prompt()
    box.tool_script(script)
    after = box.picture()
    outcome = box.restore()
    assert box.picture() == before
    box.undo(outcome["id"])
    assert box.picture() == after


def test_a_file_that_must_not_be_stored_stays_even_by_force(box):
    box.configure(record={"secrets": ["*.vault"]})
    box.prompt()
    box.tool_script("echo words > a.vault")
    assert left(box, box.restore("--force", status=1)) == ["a.vault"]
    assert box.read("a.vault") == "words\n"


def test_the_persons_secret_in_a_file_of_the_turns_is_sealed_if_force_removes_it(box):
    box.prompt()
    box.tool_write("a", "one\n")
    box.write("a", "-----BEGIN PRIVATE KEY-----\nb3BlbnNzaC1rZXktdjEAAAAA\n")
    outcome = box.restore("--force")
    assert box.picture() == {} and b"PRIVATE" not in box.stored()
    box.undo(outcome["id"])
    assert "PRIVATE" in box.read("a")


@pytest.mark.parametrize(
    "script",
    [
        "mv data/0 here",
        "mv data/0 tracked",
        "mv data shown",
        "mv data/deep/2 here",
        "rm .gitignore; touch data/new",
        "rm -rf .git; touch data/new",
    ],
)
def test_the_only_copy_of_what_no_checkpoint_covered_stays(box, script):
    box.prelude += "hooks.BULKY_FILES = 2"
    box.commit({".gitignore": "data/\n", "tracked": "one\n"})
    box.fill({name: f"only copy of {name}\n" for name in ("data/0", "data/1", "data/deep/2")})
    time.sleep(0.05)  # So that they are surely older than the command.
    box.prompt()
    box.tool_script(script)
    box.restore(status=None)
    assert len(box.shell("grep -rh 'only copy of' .. --exclude-dir=home").splitlines()) == 3


def test_a_link_that_the_person_put_in_a_folders_place_is_not_written_through(box):
    box.fill({"d/a": "one\n", "d/b": "one\n", "../other/a": "two\n"})
    box.prompt()
    box.tool_script("echo two > d/a; rm d/b")
    box.shell("rm -r d; ln -s ../other d")
    before = box.picture(box.root / "other")
    box.restore("--force", status=1)
    assert box.picture(box.root / "other") == before


# Other people's changes stay


def test_the_persons_work_before_during_between_and_after_the_prompts(box):
    def person(number):
        box.shell(f"sed -i 's/^line {number}$/mine {number}/' a; echo mine > mine{number}")

    box.write("a", LINES)
    box.prompt()
    box.tool_edit("a", "line 0\n", "zero\n").batch()
    person(3)
    box.tool_script("sed -i s/line.6/six/ a")
    box.send("Stop")
    person(9)
    box.prompt()
    box.tool_script("sed -i s/line.12/twelve/ a; rm mine3 mine9")
    box.send("Stop")
    person(15)
    box.restore("--back", 2)
    assert box.read("a") == re.sub(r"line (3|9|15)\n", r"mine \1\n", LINES)
    assert sorted(box.picture()) == ["a", "mine15", "mine3", "mine9"]


def test_the_persons_chmod_stays(box):
    box.write("a", "one\n")
    box.prompt()
    box.tool_script("echo two > a")
    (box.project / "a").chmod(0o700)
    box.restore()
    assert box.tree() == {"a": (b"one\n", 0o100700)}


@pytest.mark.parametrize(
    "agent, person",
    [
        ("echo two > a", "echo mine > a"),
        ("echo two > a", "rm a"),
        ("rm a", "echo mine > a"),
        ("echo new > new", "echo mine >> new"),
        ("printf '\\0two' > a", "printf '\\0mine' > a"),
    ],
)
def test_a_clash_is_left_and_named_and_force_puts_back_the_old_bytes(box, agent, person):
    box.fill({"a": "one\n", "b": "one\n"})
    before = box.picture()
    box.prompt()
    box.tool_script(agent + "; echo two > b")
    box.shell(person)
    mine = {**box.picture(), "b": before["b"]}
    outcome = box.restore(status=1)
    assert left(box, outcome) == [person.split()[-1]]
    assert outcome["left"][0]["reason"]
    assert box.picture() == mine
    forced = box.restore("--force")
    assert box.picture() == before
    box.undo(forced["id"])
    assert box.picture() == mine


def test_another_sessions_work_in_the_same_file_stays(box):
    box.write("a", LINES)
    box.prompt()
    box.tool_script("sed -i s/line.2$/two/ a")
    box.tool_script("sed -i s/line.9/nine/ a; echo theirs > b", session_id="other", prompt_id="theirs")
    box.tool_script("sed -i s/line.15/fifteen/ a")
    box.restore()
    assert box.read("a") == LINES.replace("line 9", "nine")
    assert box.read("b") == "theirs\n"


# Git


def test_an_edit_inside_git_is_left_and_named(box):
    box.commit()
    box.prompt()
    box.tool_write(".git/info/exclude", "new\n")
    assert left(box, box.restore("--force", status=1)) == [".git/info/exclude"]
    assert box.read(".git/info/exclude") == "new\n"


# Ignored files


@pytest.fixture
def ignored(box):
    box.commit({".gitignore": "out/\n", "a": "one\n", "out/text": "one\n", "out/db": b"\0one"})
    before = box.picture()
    box.prompt()
    box.tool_write("a", "two\n")
    return before


def test_new_ignored_files_and_changed_binaries_stay_unless_named(box, ignored):
    box.tool_script("echo two > out/text; printf '\\0two' > out/db; echo new > out/new")
    turn = box.turn
    outcome = box.restore(status=1)
    assert (box.names(outcome["restored"]), left(box, outcome)) == (["a", "out/text"], ["out/db"])
    box.restore("--to", turn, "out/db", "out/new")
    assert box.picture() == ignored


def test_an_ignored_file_that_the_call_names_is_like_any_other(box, ignored):
    box.tool_bash("echo new > out/new; echo more >> out/db")
    box.tool_write("out/written", "new\n")
    box.restore()
    assert box.picture() == ignored


@pytest.mark.parametrize(
    "scripts",
    [
        ["rm -r out"],
        ["rm out/text", "echo rebuilt > out/text"],
        ["echo new > out/new", "rm out/new"],
        ["printf '\\0two' > out/db", "rm out/db"],
    ],
    ids="; ".join,
)
def test_an_ignored_file_is_judged_by_the_whole_turn(box, ignored, scripts):
    for script in scripts:
        box.tool_script(script)
    box.restore("--include-uncertain")
    assert box.picture() == ignored


def test_a_new_ignored_file_stays_as_it_is_however_often_it_was_written(box, ignored):
    box.tool_script("echo 1 > out/new")
    box.tool_script("echo 2 > out/new")
    box.restore()
    assert box.read("out/new") == "2\n"


def test_new_files_go_that_only_the_turns_own_rule_ignores(box, ignored):
    box.tool_script("echo new > made")
    box.tool_script("echo made >> .gitignore")
    box.tool_script("echo more >> made")
    box.restore()
    assert box.picture() == ignored


# Folders


def test_only_the_turns_own_folders_go_and_only_if_empty(box):
    (box.project / "old").mkdir()
    box.prompt()
    box.tool_write("old/by/tool/file", "new\n")
    box.tool_script("mkdir -p by/script shared; echo new | tee by/script/file shared/file")
    box.write("shared/mine", "mine\n")
    box.restore()
    assert sorted(box.picture()) == ["old", "shared", "shared/mine"]


def test_a_file_does_not_replace_a_folder_that_holds_the_persons_work(box):
    box.write("a", "one\n")
    box.prompt()
    box.tool_script("rm a; mkdir a; echo new > a/new")
    box.write("a/mine", "mine\n")
    assert left(box, box.restore("--force", status=1)) == ["a"]
    assert box.read("a/mine") == "mine\n"


def test_a_socket_or_pipe_in_a_files_place_holds_up_no_other_file(box):
    box.fill({"a": "one\n", "b": "one\n"})
    box.prompt()
    box.tool_script("rm a b; mkfifo a; mkdir d; mkfifo d/pipe")
    box.restore(status=None)
    assert box.read("b") == "one\n"
    assert os.path.exists(box.project / "d/pipe")


def test_a_servers_log_that_has_grown_since_is_mentioned_and_is_no_failure(box):
    box.commit({".gitignore": "*.log\n", "a": "one\n", "dev.log": "started\n"})
    box.prompt()
    box.tool_script("echo two > a; echo reloaded >> dev.log")
    box.shell("echo request >> dev.log")
    outcome = box.restore()
    assert box.read("a") == "one\n" and box.read("dev.log") == "started\nreloaded\nrequest\n"
    assert outcome["left"] == [] and "dev.log" in outcome["notes"][0]


def test_a_loss_that_is_found_after_its_hook_has_ended_is_told_at_the_next_step(box):
    box.configure(record={"secrets": [".env"]})
    box.commit({".gitignore": ".env\n", ".env": "KEY=1\n"})
    box.prompt()
    call = box.begin("Bash", {"command": "npm run task"})
    box.shell("rm .env")
    box.run("hook", "--finish", box.project)
    assert "cannot be brought back: .env" in call.end().result["systemMessage"]
    assert "cannot be brought back: .env" in call.batch()["additionalContext"]
    assert box.send("Stop") == {}


def test_no_earlier_prompt_is_suggested_where_there_is_none(box):
    box.prompt()
    box.tool_write("a", "one\n")
    box.write("a", "mine\n")
    assert "--back" not in box.run("restore", "--yes", status=1).out


def test_the_preview_gives_a_rename_one_line(box):
    box.commit({"old": "text\n" * 50, "b": "one\n"})
    box.prompt()
    box.tool_bash("mv old new; echo two > b")
    preview = box.run("restore", "--dry-run").out
    assert "new → old" in preview and "-two" in preview and "text" not in preview and "removed" not in preview
