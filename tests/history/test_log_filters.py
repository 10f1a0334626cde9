"""`log` answers "which prompt did this?": its headings, its filters, `--net` and the pager."""

import os
import re
import time
from datetime import datetime, timedelta, timezone

import pytest
from sandbox import changed_lines
from steady import SteadySandbox
from terminal import Terminal

HOUR = 3600


def names(cards):
    return [os.path.basename(card["path"]) for card in cards]


def outline(text):
    """The prompts and the file names in a log, in order."""
    return [
        prompt or name for prompt, name in re.findall(r"(?m)^(?:(❯ .*?)(?:  turn .*)?$|● (?:\[.*?\] )?(\S+))", text)
    ]


def on_terminal(box, *arguments, **env):
    with Terminal(box, box.argv("log", *arguments), env={"NO_COLOR": "1", **env}) as terminal:
        assert terminal.ends_restored() == 0
    return terminal.text().replace("\r", "")


def backdate(box, times):
    """Rewrite the times of some files' changes."""
    for name, when in times.items():
        box.sql("UPDATE change SET time = ? WHERE path = ?", when, str(box.project / name))


@pytest.fixture(scope="session")  # A worker keeps no other fixtures from one test to the next.
def day(tmp_path_factory, bytecode):
    """Three prompts in two sessions. The tests only read it."""
    box = SteadySandbox(tmp_path_factory.mktemp("day"), bytecode)
    box.commit({"src/cart.py": "import os\nRATE = 19\n", "README": "Shop\n"})
    box.send("SessionStart", source="startup")
    box.prompt("Lower the tax")
    box.tool_edit("src/cart.py", "RATE = 19", "RATE = 7")
    box.tool_bash("sed -i s/Shop/Größe/ README")
    box.send("Stop")
    box.session = "session-2"
    box.send("SessionStart", source="startup")
    box.prompt("Add a basket\nand a second line")
    box.tool_write("src/basket.py", "from cart import RATE\nitems[0] = 'a.*b'\n", agent_id="a1", agent_type="Plan")
    box.tool_write("notes", "later\n")
    box.send("Stop")
    box.turn = "0a1b2c3d-ffff"
    box.send("UserPromptSubmit", prompt="Write a test")
    box.tool_write("test.py", "assert RATE\n")
    box.send("Stop")
    yield box
    assert box.errors() == ""


def test_changes_are_grouped_under_their_prompts(day):
    shown = outline(day.run("log", "--all").out)
    assert shown[:3] == ["❯ Lower the tax", "src/cart.py", "README"]
    assert shown[3].startswith("❯ Add a basket")
    assert shown[4:] == ["src/basket.py", "notes", "❯ Write a test", "test.py"]


def test_a_heading_gives_an_id_that_the_turn_filter_takes(day):
    turn = re.search(r"❯ Write a test  turn (\S+)", day.run("log").out)[1]
    assert names(day.log("--turn", turn)) == ["test.py"]


def test_two_sessions_that_take_turns_get_one_heading_each(box):
    for session, name in ("1a", "2b", "1c", "2d"):
        box.session = f"session-{session}"
        box.turn = f"turn-{session}"
        box.send("UserPromptSubmit", prompt=f"Job {session}")
        box.tool_write(name, "x\n")
    assert outline(box.run("log").out) == ["❯ Job 1", "a", "c", "❯ Job 2", "b", "d"]


def test_an_undo_is_not_shown_as_the_last_prompts_work(box):
    box.prompt("Write it")
    box.tool_write("a", "x\n")
    box.run("undo", "--yes")
    assert outline(box.run("log").out) == ["❯ Write it", "a", "❯ (taken back)", "a"]


def test_a_heading_is_redacted_and_cannot_drive_the_terminal(box):
    box.prompt("Use \x1b[2J API_TOKEN=hunter2hunter2")
    box.tool_write("a", "x\n")
    assert outline(box.run("log").out)[0] == r"❯ Use \x1b[2J API_TOKEN=[redacted]"


def test_stat_has_headings_on_a_terminal_and_one_line_a_change_in_a_pipe(day):
    piped = day.run("log", "--stat", "--all").out.splitlines()
    assert [line.split()[-1] for line in piped] == [card["id"] for card in day.log("--all")]
    assert outline(on_terminal(day, "--stat", "--all")) == outline(day.run("log", "--all").out)


def test_stat_marks_what_is_uncertain(box):
    box.prompt()
    box.tool_write("sure", "x\n")
    box.begin("Write", {"file_path": str(box.project / "unsure"), "content": "x\n"})
    box.write("unsure", "x\n")
    box.send("Stop")
    lines = box.run("log", "--stat").out.splitlines()
    assert [" uncertain " in line for line in lines] == [False, True]


def test_json_names_the_prompt_the_turn_and_the_host(day):
    card = day.log()[-1]
    assert (card["prompt"], card["turn"], card["host"]) == ("Write a test", "0a1b2c3d-ffff", "claude")


def test_json_has_nulls_for_a_change_with_no_prompt(box):
    box.turn = ""
    box.tool_write("a", "x\n")
    (card,) = box.log()
    assert (card["prompt"], card["turn"], card["host"]) == (None, None, "claude")


def test_an_id_finds_its_change_in_any_session(day):
    card = day.log("--all")[0]
    assert day.log(card["id"]) == [card]
    assert outline(day.run("log", card["id"]).out) == ["❯ Lower the tax", "src/cart.py"]


def test_a_file_that_is_named_like_an_id_can_be_asked_for(box):
    box.tool_write("deadbeef", "x\n")
    box.tool_write("other", "x\n")
    assert names(box.log("deadbeef")) == ["deadbeef"]
    (box.project / "deadbeef").unlink()
    assert "./deadbeef" in box.run("log", "deadbeef", status=1).err
    assert names(box.log("./deadbeef")) == ["deadbeef"]


def test_the_id_of_a_summary_shows_its_files(box):
    box.prompt()
    box.tool_bash("for n in $(seq 101); do echo $n > f$n; done")
    (summary,) = box.log()
    assert sum(card["kind"] == "created" for card in box.log(summary["id"])) == 101


@pytest.mark.parametrize(
    "arguments, expected",
    [
        (["--turn", "turn-1"], "cart.py README"),
        (["--turn", "0a1"], "test.py"),
        (["--grep", "rate = 7"], "cart.py"),
        (["--grep", "RATE = 19"], "cart.py"),
        (["--grep", "import os"], ""),
        (["--grep", "lower THE"], "cart.py README"),
        (["--grep", "sed -i"], "README"),
        (["--grep", "GRÖ"], "README"),
        (["--grep", "[0] = 'a.*b'"], "basket.py"),
        (["--grep", ".*"], "basket.py"),
        (["--grep", "RATE"], "cart.py basket.py test.py"),
        (["--grep", "RATE", "src"], "cart.py basket.py"),
        (["--grep", "RATE", "--session", "n-2"], "basket.py test.py"),
        (["--grep", "RATE", "--agent", "main", "--since", "1d"], "cart.py test.py"),
        (["--grep", "RATE", "--turn", "turn-1", "--net"], "cart.py"),
        (["--turn", "turn-1", "README"], "README"),
        (["--turn", "turn-1", "--agent", "plan"], ""),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_filters_look_through_every_session_and_combine(day, arguments, expected):
    assert names(day.log(*arguments)) == expected.split()


@pytest.mark.parametrize(
    "arguments, complaint",
    [
        ("--turn absent", "no turn"),
        ("--turn turn-", "several turns"),
        ("--since soon", "cannot read the time"),
        ("--since 2026-02-30", "cannot read the time"),
        ("0123abcd", "no change has the ID"),
    ],
)
def test_a_filter_that_means_nothing_is_refused(day, arguments, complaint):
    assert complaint in day.run("log", *arguments.split(), status=1).err


def test_a_search_with_no_result_says_so_on_stderr(day):
    done = day.run("log", "--grep", "nowhere")
    assert done.out == ""
    assert "No such changes" in done.err


def test_grep_does_not_look_into_a_secret(box):
    box.tool_write(".env", "DB=swordfish\n")
    assert box.log("--grep", "swordfish") == []


def test_since_takes_a_span(box):
    ages = {"a": 240, "b": 50, "c": 5, "d": 1}
    for name in ages:
        box.tool_write(name, "x\n")
    backdate(box, {name: time.time() - hours * HOUR for name, hours in ages.items()})
    for span, expected in {"30m": "", "2h": "d", "0.5d": "cd", "3 days ago": "bcd", "2w": "abcd"}.items():
        assert names(box.log("--since", span)) == list(expected), span


def test_since_takes_days_and_dates_in_local_time(box):
    east = 12 - datetime.now(timezone.utc).hour  # It is about noon there, so the date cannot change during the test.
    midnight = datetime.now(timezone(timedelta(hours=east))).replace(hour=0, minute=0, second=0)
    hours = {"a": -24.1, "b": -23.9, "c": 0.1, "d": 9.6}
    for name in hours:
        box.tool_write(name, "x\n")
    backdate(box, {name: midnight.timestamp() + hour * HOUR for name, hour in hours.items()})
    cases = {"yesterday": "bcd", "today": "cd", str(midnight.date()): "cd", "9:30": "d", "yesterday 12:00": "cd"}
    cases[box.log()[-1]["time"]] = "d"
    cases["23:30"] = "cd"  # It has yet to come today.
    for moment, expected in cases.items():
        assert names(box.log("--since", moment, env={"TZ": f"LOC{-east}"})) == list(expected), moment


def test_a_resumed_session_keeps_its_history_and_leaves_out_the_one_between(box):
    for session, name in ("1a", "2b"):
        box.session = f"session-{session}"
        box.send("SessionStart", source="startup")
        box.tool_write(name, "x\n")
        box.send("SessionEnd")
    box.session = "session-1"
    box.send("SessionStart", source="resume")
    assert names(box.log()) == ["a"]


@pytest.fixture
def edited(box):
    box.write("a", "1\n2\n3\n")
    box.prompt("first")
    box.tool_edit("a", "1", "one")
    box.prompt("second")
    box.tool_edit("a", "2", "two")
    box.send("Stop")


def test_net_includes_what_the_person_has_done_since_and_says_so(box, edited):
    box.write("a", "1\ntwo\nmine\n")
    (card,) = box.log("--net")
    assert changed_lines(card) == ["-2", "-3", "+two", "+mine"]
    assert "something else has changed this file" in card["notes"][0]


def test_net_is_empty_after_a_rewind(box, edited):
    box.tool_write("new", "x\n")
    box.write("a", "1\n2\n3\n")
    (box.project / "new").unlink()
    assert box.log("--net") == []
    box.prompt()
    assert box.log("--net") == []


def test_net_shows_a_file_that_the_person_deleted(box, edited):
    (box.project / "a").unlink()
    assert [card["kind"] for card in box.log("--net")] == ["deleted"]


def test_net_follows_a_restore(box, edited):
    box.run("restore", "--yes")
    assert [changed_lines(card) for card in box.log("--net")] == [["-1", "+one"]]


def test_the_net_of_an_earlier_turn_ends_with_that_turn(box, edited):
    box.write("a", "one\ntwo\nmine\n")
    assert [changed_lines(card) for card in box.log("--net", "--turn", "turn-1")] == [["-1", "+one"]]


@pytest.fixture
def long_log(box):
    box.tool_write("a", "".join(f"line {number}\n" for number in range(100)))


@pytest.mark.parametrize("arguments", [[], ["--patch"]], ids=["cards", "patch"])
def test_a_long_log_on_a_terminal_goes_through_the_pager(box, long_log, arguments):
    assert on_terminal(box, *arguments, PAGER="cat > ../paged") == ""
    assert box.read("../paged") == box.run("log", *arguments).out


def test_a_short_log_and_a_pipe_get_no_pager(box, long_log):
    assert "● a" in on_terminal(box, "--stat", PAGER="cat > ../paged")
    assert "line 99" in box.run("log", env={"PAGER": "cat > ../paged"}).out
    assert not (box.root / "paged").exists()


@pytest.mark.parametrize("env", [{"PAGER": ""}, {"PATH": "/absent"}, {"PAGER": "absent-pager"}], ids=str)
def test_without_a_pager_the_log_is_still_printed(box, long_log, env):
    assert "line 99" in on_terminal(box, **env)


def test_a_pager_that_is_left_early_is_no_error(box):
    box.tool_write("a", ("x" * 1000 + "\n") * 400)
    assert on_terminal(box, PAGER="true") == ""


def test_less_is_told_to_keep_the_colours(box, long_log):
    box.write(box.root / "bin/less", '#!/bin/sh\necho "$LESS" > ../options; /bin/cat > ../paged\n').chmod(0o755)
    on_terminal(box, PATH=str(box.root / "bin"), NO_COLOR="")
    assert "R" in box.read("../options")
    assert "\x1b[32mline 99" in box.read("../paged")
