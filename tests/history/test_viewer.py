"""The layout and the keys of `watch`, as a terminal shows them, and the layouts of `log`."""

import random
import re

import pytest
from sandbox import LONG, changed_lines
from screen import cells
from terminal import Terminal
from worker import served_by_worker

KEYS = {"Ctrl-d": "\x04", "Ctrl-u": "\x15", "PgDn": "\x1b[6~", "PgUp": "\x1b[5~", "Enter": "\r", "Tab": "\t"}


class Changes:
    """Has an agent change f0, f1 and so on."""

    def __init__(self, box):
        self.box, self.count = box, 0
        box.configure(budget={"mode": "off"})

    def add(self, old="a\n", new="b\n", session="session-1", prompt="", turn="", command=""):
        box, name = self.box, f"f{self.count}"
        self.count += 1
        box.session, box.turn = session, turn or prompt[:9]
        if prompt:
            box.send("UserPromptSubmit", prompt=prompt)
        box.write(name, old)
        if command:
            call = box.begin("Bash", {"command": command})
            box.write(name, new)
            call.end()
        else:
            box.tool_edit(name, old, new).batch()


class Watch(Terminal):
    def __init__(self, box, width=60, height=10, prelude=""):
        super().__init__(box, box.argv("watch", prelude=prelude), size=(height, width))

    def __enter__(self):
        self.wait_for("following")
        return self

    def press(self, *keys):
        self.type("".join(KEYS.get(key, key) for key in keys))

    def lines(self):
        """The rows, without the time, the id and the rule that end a card's header."""
        return [re.sub(r" [\d:]{8} [0-9a-f]{8}( ─*)?$", "", row) for row in self.rows()]

    def expect(self, *starts, at=0):
        """Wait until the rows from `at` on start with these texts."""
        self.wait_for(lambda: all(map(str.startswith, self.lines()[at:], starts)))

    def expect_exactly(self, *lines, at=0):
        self.wait_for(lambda: tuple(self.lines()[at:][: len(lines)]) == lines)


@pytest.fixture
def changes(box):
    with served_by_worker(box):
        yield Changes(box)


def test_one_column_and_two(box, changes):
    changes.add("keep\nx = 1\ngone\n", "keep\nx = 2\n", prompt="Fix it", command="make")
    heading = ["❯ Fix it", "▶ f0 +1 -2 modified Bash", "  $ make"]
    one_column = ["  1   1  keep", "  2     -x = 1", "  3     -gone", "      2 +x = 2"]
    with Watch(box) as watch:
        watch.expect_exactly(*heading, *one_column)
    with Watch(box, width=100) as watch:
        columns = [[side.strip() for side in row.split("│")] for row in watch.lines()[3:6]]
        assert columns == [["1  keep", "1  keep"], ["2 -x = 1", "2 +x = 2"], ["3 -gone", ""]]
        watch.press("v")
        watch.expect_exactly(*heading, *one_column)


@pytest.mark.parametrize(
    "old, new, removed, added",
    [("return total(a, b)", "return total(a, c) + 1", ["b"], ["c", " + 1"]), ("import os", "x = 1", [], [])],
)
def test_changed_words_are_marked_unless_the_line_is_new(box, changes, old, new, removed, added):
    changes.add(old + "\n", new + "\n")
    with Terminal(box, box.argv("log", "--side-by-side")) as terminal:
        assert terminal.ends_restored() == 0
    marked = [re.findall(f"\x1b\\[{colour};7m(.*?)\x1b", terminal.output.decode()) for colour in (31, 32)]
    assert marked == [removed, added]


@pytest.mark.parametrize("name, coloured", [("a.py", ["return", "'if'", "42"]), ("notes", [])])
def test_syntax_colour_follows_the_files_name(box, name, coloured):
    box.write(name, "return 'if' + 42\nold\n")
    box.tool_edit(name, "old", "new")
    with Watch(box, width=100) as watch:
        watch.wait_to_show("+new")
        tokens = re.findall(r"\x1b\[3[456]m([^\x1b]+)", watch.output.decode())
    assert [token for token in dict.fromkeys(tokens) if token in "return 'if' + 42"] == coloured


@pytest.mark.parametrize("width", [40, 41, 47, 64, 90])
def test_wrapping_loses_nothing_and_no_row_is_too_wide(box, changes, width):
    rng = random.Random(width)
    lines = ["".join(rng.choices(["x", "y", " ", " ", "漢", "🙂", "z\u0301"], k=rng.randrange(60))) for _ in range(200)]
    changes.add("q\n", "\n".join(lines) + "\n")
    _, *rows = box.run("log", "--side-by-side", env={"COLUMNS": str(width)}).out.splitlines()
    assert max(sum(map(cells, row)) for row in rows) <= width
    shown = re.findall("[xyz漢🙂\u0301]", "".join(rows))
    assert "".join(shown) == "".join(lines).replace(" ", "")


def test_following_pausing_and_moving(box, changes):
    for _ in range(9):
        changes.add()
    with Watch(box) as watch:
        watch.wait_to_show("following │ 9/9")
        watch.press("k")
        watch.wait_to_show("PAUSED")
        paused = watch.lines()
        changes.add()
        watch.wait_to_show("/10")
        assert watch.lines()[:-1] == paused[:-1]
        watch.press("PgDn")
        watch.wait_to_show("following │ 10/10")
        watch.press("g")
        watch.expect("▶ f0")
        watch.press("n", "n")
        watch.expect("▶ f2")
        watch.press("N")
        watch.expect("▶ f1")
        watch.press("j")
        watch.expect_exactly("▶ f1 +1 -1 modified Edit", "      1 +b")
        watch.press("Ctrl-d")
        watch.expect("▶ f2")
        watch.press("Ctrl-u", "PgUp")
        watch.expect("▶ f0")
        watch.press("G")
        watch.wait_to_show("following")
        watch.press("p")
        watch.wait_to_show("PAUSED")


def test_folding_wrapping_help_and_the_session_filter(box, changes):
    changes.add(new="long " * 20 + "\n")
    changes.add(session="session-2")
    with Watch(box) as watch:
        watch.press("w")
        watch.wait_for(lambda: watch.lines()[2].endswith("…"))
        watch.press("z")
        watch.wait_for(lambda: [row[:13] for row in watch.lines()[:3]] == ["● [sion-1] f0", "▶ [sion-2] f1", ""])
        watch.press("Enter")
        watch.expect_exactly("  1     -a", at=2)
        for names in (["f0"], ["f1"], ["f0", "f1"]):
            watch.press("Tab")
            watch.wait_for(lambda names=names: re.findall(r"f\d", "\n".join(watch.lines())) == names)
        watch.press("?")
        watch.wait_to_show("half a page")
        watch.press("\x1b")
        watch.wait_to_show("f1")
        watch.press("\x1b")
        assert watch.ends_restored() == 0


def test_cards_are_grouped_by_their_prompt(box, changes):
    for turn in "aab":
        changes.add(turn=turn, prompt=f"Do {turn}")
    with Watch(box) as watch:
        watch.press("z")
        watch.expect("❯ Do a", "● f0 +", "● f1 +", "❯ Do b", "▶ f2 +")


def test_undo_asks_first(box):
    box.tool_write("f0", "x\n")
    box.tool_write("f1", "x\n")
    with Watch(box) as watch:
        watch.press("N", "u")
        watch.expect_exactly(" Undo the change to f0? [y/N]", at=-1)
        watch.press("q")
        watch.wait_to_show("PAUSED")
        assert sorted(box.tree()) == ["f0", "f1"]
        watch.press("u", "y", "y", "q")
        assert watch.ends_restored() == 0
    assert sorted(box.tree()) == ["f1"]
    assert len(box.log()) == 3


def test_r_restores_to_before_the_selected_prompt_after_its_preview(box):
    for name in ("first", "second", "third"):
        box.prompt(f"make {name}")
        box.tool_write(name, "x\n")
    with Watch(box, height=20) as watch:
        watch.press("N", "r")
        watch.wait_to_show("Restore 2 files as shown?")
        assert re.findall(r"❯ make (\w+)", str(watch.rows())) == ["second", "third"]
        watch.press("n")
        watch.wait_to_show("PAUSED")
        assert len(box.tree()) == 3
        watch.press("r", "y")
        watch.wait_to_show("Restored 2 files")
    assert sorted(box.tree()) == ["first"]


def test_a_search_keeps_the_cards_that_match(box, changes):
    for text in ("apple\n", "pear\n", "Pineapple\n"):
        changes.add(new=text)
    with Watch(box, height=20) as watch:
        watch.press("/", *"APPLE", "Enter")
        watch.wait_to_show("2/2 │ /APPLE")
        assert "pear" not in str(watch.rows())
        watch.press("\x1b")
        watch.wait_for(lambda: "pear" in str(watch.rows()))


def test_o_reveals_edits_in_the_clients_temporary_folders(box):
    box.tool_write("shown", "x\n")
    box.tool_write(box.root / "tmp/claude-0/scratch", "draft\n")
    with Watch(box, width=100) as watch:
        watch.wait_to_show("1 hidden (o)")
        assert "draft" not in watch.text()
        watch.press("o")
        watch.wait_to_show("draft")


NOTE_OPENED_COPIES = """
def audit(event, arguments):
    if event == "open" and "/.texts/" in str(arguments[0]):
        with open("opened", "a") as file:
            print(arguments[0], file=file)
sys.addaudithook(audit)
"""


@pytest.mark.long
def test_only_what_comes_into_view_is_read_or_diffed(box, changes):
    def opened():
        return set(box.read("opened").splitlines())

    box.send("SessionStart")
    for _ in range(3000):
        changes.add(new=f"{changes.count}\n")
    with Watch(box, prelude=NOTE_OPENED_COPIES) as watch:
        watch.press("k", "PgUp", "?")
        watch.wait_to_show("half a page")
        watch.wait_to_show("PAUSED")
        loaded = int(re.search(r"\d+/(\d+)", watch.lines()[-1])[1])
        assert len(opened()) < 10 and loaded < 1000
        watch.press("x", "g")
        watch.expect("▶ f0 ")
        assert len(opened()) < 20


@pytest.mark.parametrize("seed", range(30 if LONG else 3))
def test_any_keys_at_any_size_leave_a_sound_screen(box, changes, seed):
    rng = random.Random(seed)
    keys = "j k Ctrl-d Ctrl-u PgDn PgUp g G p n N Enter z v w Tab d u y ? x".split()
    with Watch(box) as watch:
        for _ in range(100):
            text = "".join(rng.choices(["a", "漢", "\t", "\x1b]0;", "e\u0301", "\n", "\n"], k=rng.randrange(60)))
            if rng.random() < 0.1:
                changes.add(new=text, session=rng.choice("ab"), prompt=text)
            watch.resize(rng.choice([1, 2, 3, 24]), rng.choice([1, 2, 9, 80, 160]))
            watch.press(rng.choice(keys))
            watch.read()
        watch.resize(24, 100)
        watch.press("x", "x", "?")
        watch.wait_for(lambda: "half a page" in watch.lines()[2] and "? keys" in watch.lines()[-1])
        watch.press("q")
        assert watch.ends_restored() == 0
    assert b"\x1b]0;" not in watch.output


def test_log_net_and_side_by_side(box):
    box.write("a", "1\n2\n")
    box.tool_edit("a", "1", "one")
    box.tool_bash("sed -i s/one/uno/ a; echo x > b")
    box.tool_bash("rm b")
    assert [(card["tool"], changed_lines(card)) for card in box.log("--net")] == [("2 changes", ["-1", "+uno"])]
    assert (
        box.run("log", "--net", "--side-by-side", env={"COLUMNS": "42"}).out.split("\n")[1]
        == f"{'  1 -1':20}│   1 +uno"
    )
