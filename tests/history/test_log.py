import json
import os
import shutil

import limits
import pytest
from sandbox import changed_lines


def names(cards):
    return [os.path.basename(card["path"]) for card in cards]


def test_a_card_as_json_and_as_text(box):
    box.write("src/a.py", "one\ntwo\n")
    box.tool_edit("src/a.py", "two\n", "2", agent_id="a1", agent_type="Explore")
    (card,) = box.log()
    diff = "@@ -1,2 +1,2 @@\n one\n-two\n+2\n\\ No newline at end of file\n"
    expected = {"session": "session-1", "agent": "Explore", "tool": "Edit", "path": str(box.project / "src/a.py")}
    expected.update(kind="modified", added=1, removed=1, diff="--- a/src/a.py\n+++ b/src/a.py\n" + diff)
    assert expected.items() <= card.items()
    header, body = box.run("log").out.split("\n", 1)
    assert header.startswith("● src/a.py +1 -1 modified Edit (Explore) ") and header.endswith(card["id"])
    assert body == diff + "\n"
    assert box.run("log", "--stat").out == header + "\n"


def test_a_long_diff_is_cut_with_a_count_but_not_in_json(box):
    box.tool_write("a.txt", "".join(f"{number}\n" for number in range(620)))
    shown = box.run("log").out
    assert "+620 -0" in shown and shown.endswith("+499\n… 120 more lines\n\n")
    assert len(changed_lines(box.log()[0])) == 620


@pytest.mark.parametrize(
    "content, kind, notice",
    [(b"\0\1", "binary", "binary file: no file → 2 bytes"), (b"\xe9", "binary", "binary"), (b"", "created", "empty")],
)
def test_one_line_notices(box, content, kind, notice):
    box.tool_write("a", content)
    assert [(card["kind"], card["diff"]) for card in box.log()] == [(kind, None)]
    assert notice in box.run("log").out.strip().split("\n", 1)[1]


def test_missing_deleted_and_unchanged(box):
    box.begin("Write", {"file_path": "never.txt"}).end()
    call = box.begin("Write", {"file_path": str(box.write("gone.txt", "a\n"))})
    (box.project / "gone.txt").unlink()
    call.end()
    box.begin("Write", {"file_path": str(box.write("same.txt", "a\n"))}).end()
    assert [(card["kind"], card["notes"]) for card in box.log()] == [
        ("missing", ["the file is missing after the change"]),
        ("deleted", []),
        ("modified", ["unchanged"]),
    ]


def test_a_notebook_is_diffed_by_cell_source(box):
    def notebook(source, **style):
        return json.dumps({"cells": [{"cell_type": "code", "id": "c1", "source": source, "outputs": []}]}, **style)

    call = box.begin("NotebookEdit", {"notebook_path": str(box.write("n.ipynb", notebook(["x = 1\n", "y = 2"])))})
    box.write("n.ipynb", notebook("x = 3\ny = 2", indent=1))
    call.end()
    assert changed_lines(box.log()[0]) == ["-x = 1", "+x = 3"]


def test_control_characters_are_shown_not_obeyed(box):
    box.tool_write("\x1b[2J.txt", "\x1b]0;title\x07 \u202e \x9b\rx\n", agent_id="a", agent_type="\x1b[1m")
    shown = box.run("log").out
    assert shown.replace("\n", "").isprintable() and r"+\x1b]0;title\x07 \u202e \x9b\rx" in shown


def test_a_change_of_line_endings_can_be_seen(box):
    box.write("a.txt", "a\r\nb\r\n")
    box.tool_edit("a.txt", "b", "c")
    box.tool_edit("a.txt", "a\r", "a")
    shown = box.run("log").out
    assert "-b\n+c\n" in shown and "-a\\r\n+a\n" in shown


@pytest.mark.parametrize("env, coloured", [({}, True), ({"NO_COLOR": "1"}, False)])
def test_colour_on_a_terminal_only(box, env, coloured):
    box.tool_write("a.txt", "a\n")
    master, slave = os.openpty()
    box.run("log", env=env, prelude=f"os.dup2({slave}, 1)", pass_fds=[slave])
    assert (b"\x1b[32m" in os.read(master, 4096)) == coloured
    assert "\x1b" not in box.run("log").out


def test_worktrees_and_subfolders_share_a_feed_that_outlives_them(box):
    box.commit({"sub/keep": ""})
    tree, other = box.root / "tree", box.root / "other"
    box.git("worktree", "add", "-q", tree)
    other.mkdir()
    for name, cwd in (("a", box.project / "sub"), ("b", tree), ("c", other)):
        box.session = f"session-{name}"
        box.tool_write(cwd / name, "x\n", cwd=str(cwd))
    assert names(box.log()) == names(box.log(cwd=tree)) == ["a", "b"]
    assert names(box.log(cwd=other)) == ["c"]
    box.git("worktree", "remove", "--force", tree)
    first, second = box.run("log", "--stat").out.splitlines()
    assert first.startswith("● [sion-a] sub/a ") and second.startswith("● [tree:sion-b] b ")


def test_replay_keeps_the_last_session_and_those_active_since(box):
    steps = "1 startup, 1 a, 2 startup, 2 b, 2 resume, 2 c, 3 clear, 2 d, 3 e, 3 compact"
    for session, step in map(str.split, steps.split(",")):
        box.session = f"session-{session}"
        box.tool_write(step, "x\n") if len(step) == 1 else box.send("SessionStart", source=step)
    assert names(box.log()) == list("bcde")
    assert names(box.log("--all")) == list("abcde")
    assert names(box.log("--session", "n-1")) == ["a"]


def test_filters(box):
    box.tool_write("src/a", "x\n")
    box.tool_write("src2/b", "x\n", agent_id="a1")
    box.tool_write("c", "x\n", agent_id="a2", agent_type="Plan")
    assert [card["agent"] for card in box.log()] == [None, "subagent", "Plan"]
    for arguments, expected in [("src", "a"), ("--agent plan", "c"), ("--agent a1", "b"), ("--agent main", "a")]:
        assert names(box.log(*arguments.split())) == [expected]


def test_after_pruning_an_edit_still_shows_its_strings(box):
    box.write("a.txt", "one\ntwo\n")
    box.tool_edit("a.txt", "two", "2")
    shutil.rmtree(box.cache)
    (card,) = box.log()
    assert changed_lines(card) == ["-two", "+2"] and "no snapshot is kept" in card["notes"][0]


class Diffier:
    """A store as diffier writes it."""

    def __init__(self, box):
        self.box, self.lines = box, []

    def add(self, call, event="PostToolUse", **fields):
        record = {"cwd": str(self.box.project), "hook_event_name": event, "session_id": "s", "tool_name": "Edit"}
        record.update(tool_use_id=call, tool_input={"file_path": str(self.box.project / call)}, ts=1.7e12)
        self.lines.append(json.dumps({**record, **fields}))

    def snapshot(self, name, text=""):
        self.box.write(self.box.root / "copies/s" / name, text)

    def log(self, ending="\n"):
        spool = self.box.write(self.box.root / "events.jsonl", "\n".join(self.lines) + ending)
        return self.box.log("--spool", spool, "--snapshots", self.box.root / "copies")


def test_diffiers_store_and_each_fallback(box):
    store = Diffier(box)
    for name in ("copy", "absent", "original", "disk", "nothing"):
        box.write(name, "now\n")
        store.add(name, tool_response={"originalFile": None if name == "nothing" else "original\n"})
        store.snapshot(f"{name}.after", "after\n") if name != "disk" else None
    store.snapshot("copy", "copy\n")
    store.snapshot("absent.absent")
    edits = [{"old_string": "a", "new_string": "b"}, {"old_string": "c", "new_string": ""}]
    store.add("strings", tool_name="MultiEdit", tool_input={"file_path": "strings", "edits": edits})
    cards = store.log()
    assert [(card["kind"], changed_lines(card)) for card in cards] == [
        ("modified", ["-copy", "+after"]),
        ("created", ["+after"]),
        ("modified", ["-original", "+after"]),
        ("modified", ["-original", "+now"]),
        ("error", []),
        ("modified", ["-a", "+b", "-c"]),
    ]
    assert "as it is now" in cards[3]["notes"][0]


def test_the_path_may_come_from_the_pre_record_or_the_response(box):
    store = Diffier(box)
    store.add("a", "PreToolUse")
    store.add("a", tool_input=None, tool_response={"filePath": "/ignored"})
    store.add("b", tool_input=None, tool_response={"filePath": "/b", "userModified": True})
    cards = store.log()
    assert names(cards) == ["a", "b"] and "you changed this edit" in cards[1]["notes"][0]


def test_damaged_doubled_and_unfinished_lines(box):
    store = Diffier(box)
    store.lines += ["not json", "[]", '{"hook_event_name": "PostToolUse"}', ""]
    store.add("a", ts=None, tool_response="text")
    store.add("a")
    store.add("homeless", cwd=None)
    store.add("b", ts="2026-01-01", session_id="../..", agentdoc={"notes": 1, "feeds": 2, "path_hex": "zz"})
    store.add("unfinished")
    assert names(store.log(ending="")) == ["a", "b"]


def test_with_no_boundary_the_last_200_records_count(box):
    store = Diffier(box)
    for number in range(230):
        store.add(str(number))
    assert names(store.log()) == [str(number) for number in range(30, 230)]


def test_a_plain_log_says_when_it_leaves_out_earlier_changes(box):
    box.send("SessionStart")
    arguments = {"file_path": str(box.write("a", "x\n"))}
    calls = [f"call{number}" for number in range(limits.MAX_PLAIN_CARDS + 1)]
    box.send_all([box.payload("PostToolUse", "Edit", tool_input=arguments, tool_use_id=call) for call in calls])
    done = box.run("log")
    assert done.out.count("●") == limits.MAX_PLAIN_CARDS
    assert "last 500 changes; --all" in done.err


def test_nothing_to_show_is_said_and_a_missing_spool_is_an_error(box):
    assert "No changes are recorded" in box.run("log").err
    assert "no spool at" in box.run("log", "--spool", "absent", status=3).err


def test_a_reader_that_stops_early_is_no_error(box):
    box.tool_write("a.txt", ("x" * 1000 + "\n") * limits.MAX_CARD_LINES)
    done = box.spawn(["bash", "-c", 'set -o pipefail; "$@" | head -1', "bash", *box.argv("log")])
    assert (done.returncode, done.err) == (0, "")


def test_purge_deletes_our_data_and_nothing_else(box):
    box.tool_write("a.txt", "a\n")
    (box.cache / "link").symlink_to(box.project)
    box.run("purge")
    assert not box.cache.exists() and not box.state.exists() and box.read("a.txt") == "a\n"
