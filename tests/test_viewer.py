"""The viewer's layout and keys, which need no terminal."""

import random

import pytest
from sandbox import changed_lines

import agentdoc_hooks as hooks


class Changes:
    """Stands in for the spool: each entry's text is kept in memory, and each diff that is made is counted."""

    root = "/work"

    def __init__(self):
        self.texts, self.diffed = {}, set()

    def entry(self, old="a\n", new="b\n", session="session-1", **detail):
        name = f"f{len(self.texts)}"
        self.texts[name] = [hooks.Content("file", text.encode()) for text in (old, new)]
        return hooks.Entry(name, session, name, 0, "Edit", "", "", f"/work/{name}", "/work", detail)

    def card(self, entry):
        self.diffed.add(entry.id)
        return hooks.make_card(entry, *self.texts[entry.id])

    def net(self, entries):
        return entries[-1:]

    def viewer(self, entries):
        return hooks.Viewer(self, reversed(entries))


@pytest.fixture
def changes():
    return Changes()


def screen(viewer, *keys, width=60, height=10):
    for key in keys:
        viewer.screen(width, height)
        viewer.press(key)
    return [hooks.painted(line, False).rstrip(" ─") for line in viewer.screen(width, height)]


def test_one_column_and_two(changes):
    viewer = changes.viewer([changes.entry("keep\nx = 1\ngone\n", "keep\nx = 2\n", prompt="Fix it", command="make")])
    assert screen(viewer)[:7] == [
        "❯ Fix it",
        "▶ f0 +1 -2 modified Edit f0",
        "  $ make",
        "  1   1  keep",
        "  2     -x = 1",
        "  3     -gone",
        "      2 +x = 2",
    ]
    columns = [[side.strip() for side in row.split("│")] for row in screen(viewer, width=100)[3:6]]
    assert columns == [["1  keep", "1  keep"], ["2 -x = 1", "2 +x = 2"], ["3 -gone", ""]]
    assert screen(viewer, "v", width=100)[3] == "  1   1  keep"


def test_changed_words_are_marked_unless_the_line_is_new():
    old, new = hooks.changed_words("return total(a, b)", "return total(a, c) + 1")
    assert [[text for text, style in side if text and "word" in style] for side in (old, new)] == [["b"], ["c", " + 1"]]
    assert hooks.changed_words("import os", "x = 1") == ([("import os", "-")], [("x = 1", "+")])


def test_wrapping_loses_nothing_and_no_row_is_too_wide():
    rng = random.Random(0)
    for _ in range(1000):
        line = [("".join(rng.choices("ab  漢🙂e\u0301", k=rng.randrange(30))), style) for style in "+-"]
        width = rng.randint(2, 40)
        rows, (cut,) = hooks.fit_line(line, width, True), hooks.fit_line(line, width, False)
        assert "".join(hooks.painted(row, False) for row in rows) == hooks.painted(line, False)
        assert max(map(hooks.line_width, [*rows, cut])) <= width


def test_following_pausing_and_moving(changes):
    viewer = changes.viewer([changes.entry() for _ in range(9)])
    assert "following │ 9/9" in screen(viewer)[-1]
    paused = screen(viewer, "k")
    viewer.add([changes.entry()])
    assert screen(viewer)[:-1] == paused[:-1] and "PAUSED" in paused[-1]
    assert "following │ 10/10" in screen(viewer, "PgDn")[-1]
    assert screen(viewer, "g")[0].startswith("▶ f0") and screen(viewer, "n", "n", "N")[0].startswith("▶ f1")
    assert screen(viewer, "j")[:2] == ["▶ f1 +1 -1 modified Edit f1", "      1 +b"]
    assert screen(viewer, "Ctrl-d")[0].startswith("▶ f2") and screen(viewer, "Ctrl-u", "PgUp")[0].startswith("▶ f0")
    assert "following" in screen(viewer, "G")[-1] and "PAUSED" in screen(viewer, "p")[-1]


def test_folding_wrapping_help_and_the_session_filter(changes):
    viewer = changes.viewer([changes.entry(new="long " * 20 + "\n"), changes.entry(session="session-2")])
    assert screen(viewer, "w")[2].endswith("…")
    assert [row[:13] for row in screen(viewer, "z")[:3]] == ["● [sion-1] f0", "▶ [sion-2] f1", ""]
    assert screen(viewer, "Enter")[2] == "  1     -a"
    shown = ["\n".join(screen(viewer, "Tab")) for _ in range(3)]
    assert [("f0" in text, "f1" in text) for text in shown] == [(True, False), (False, True), (True, True)]
    assert "half a page" in screen(viewer, "?")[2] and viewer.press("Esc") is None and viewer.press("Esc") == "quit"


def test_cards_are_grouped_by_their_prompt(changes):
    viewer = changes.viewer([changes.entry(turn=turn, prompt=f"Do {turn}") for turn in "aab"])
    assert [row[:6] for row in screen(viewer, "z")[:5]] == ["❯ Do a", "● f0 +", "● f1 +", "❯ Do b", "▶ f2 +"]


def test_undo_asks_first(changes):
    entries = [changes.entry(), changes.entry()]
    viewer = changes.viewer(entries)
    assert screen(viewer, "N", "u")[-1] == " Undo the change to f0? [y/N]" and viewer.press("q") is None
    assert (viewer.press("u"), viewer.press("y"), viewer.press("y")) == (None, entries[0], None)


def test_only_what_comes_into_view_is_read_or_diffed(changes):
    viewer = changes.viewer([changes.entry() for _ in range(5000)])
    screen(viewer, "k", "PgUp")
    assert len(changes.diffed) < 10 and len(viewer.entries) < 1000
    assert screen(viewer, "g")[0].startswith("▶ f0 ") and len(changes.diffed) < 20


def test_any_keys_at_any_size_fill_the_screen_exactly(changes):
    rng = random.Random(1)
    keys = "j k Ctrl-d Ctrl-u PgDn PgUp g G p n N Enter z v w Tab d u y ? x".split()
    for _ in range(30):
        viewer = changes.viewer([])
        for _ in range(100):
            text = "".join(rng.choices(["a", "漢", "\t", "\x1b[2J", "e\u0301", "\n", "\n"], k=rng.randrange(60)))
            viewer.add([changes.entry(new=text, session=rng.choice("ab"), prompt=text)] * (rng.random() < 0.1))
            viewer.press(rng.choice(keys))
            width, height = rng.choice([1, 2, 9, 80, 160]), rng.choice([1, 2, 3, 24])
            lines = viewer.screen(width, height)
            assert len(lines) == height and max(map(hooks.line_width, lines)) <= width
            assert all(hooks.painted(line, False).isprintable() for line in lines)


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


def test_a_plain_log_says_when_it_leaves_out_earlier_changes(box):
    box.tool_bash("echo 1 > a; echo 2 > b; echo 3 > c")
    done = box.run("log", prelude="hooks.MAX_PLAIN_CARDS = 2")
    assert done.out.count("●") == 2 and "last 2 changes; --all" in done.err
