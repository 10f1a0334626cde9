"""`watch` itself, in a pseudo-terminal and in a pipe."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from client import bash, write
from terminal import Terminal


def watch(box, prelude="", **options):
    return Terminal(box, box.argv("watch", prelude=prelude), **options)


def test_it_starts_with_no_spool_follows_and_undoes(box):
    box.commit()
    with watch(box) as terminal:
        terminal.wait_for("green 0/5 files")
        box.tool_write("a.txt", "漢字 \x1b]0;title\x07\n")
        terminal.wait_for(r"漢字 \x1b]0;title\x07")
        terminal.type("u")
        terminal.wait_for("[y/N]")
        terminal.type("y")
        terminal.wait_for(lambda: not (box.project / "a.txt").exists())
        terminal.type("q")
        assert terminal.ends_restored() == 0 and b"\x1b]0;" not in terminal.output


@pytest.mark.parametrize("env", [{}, {"TERM": "vt100"}, {"NO_COLOR": "1"}, {"LC_ALL": "C"}])
def test_it_survives_resizing_damage_pruning_and_plain_terminals(box, env):
    box.tool_write("a.txt", "first é\n")
    box.tool_edit("a.txt", "first", "second")
    shutil.rmtree(box.cache)
    box.spool.write_bytes(b"\xff{damaged\n" + box.spool.read_bytes() + b'{"torn')
    with watch(box, env=env, size=(1, 1)) as terminal:
        terminal.wait_for(lambda: terminal.output)
        for size in ((2, 5), (50, 200), (1, 300), (24, 80)):
            terminal.resize(*size)
            terminal.type("jkvz?xzG")
        box.tool_write("b.txt", "THIRD-é\n")
        terminal.wait_for("THIRD-é")
        terminal.type("\x1b")
        assert terminal.ends_restored() == 0 and (b"\x1b[32m" in terminal.output) == (not env or "LC_ALL" in env)


@pytest.mark.parametrize("ending, status", [("Ctrl-C", 0), ("SIGTERM", 0), ("crash", 3)])
def test_the_terminal_is_restored(rough_box, ending, status):
    with watch(rough_box, "import signal; signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)") as terminal:
        terminal.wait_for("following")
        if ending == "Ctrl-C":
            terminal.type("\x03")
        else:
            terminal.process.send_signal(signal.SIGUSR1 if ending == "crash" else signal.SIGTERM)
        assert terminal.ends_restored() == status


@pytest.mark.parametrize("prelude, env", [("sys.modules['curses'] = None", {}), ("", {"TERM": "dumb"})])
def test_without_curses_it_streams(box, prelude, env):
    box.tool_write("a.txt", "one\n")
    with watch(box, prelude, env=env) as terminal:
        terminal.wait_for("@@ -0,0 +1 @@\r\n+one")


def test_piped_it_streams_each_card_once_across_rotations(box):
    box.tool_write("0", "x\n")
    with subprocess.Popen(box.argv("watch", "--json"), stdout=subprocess.PIPE, env=box.env, cwd=box.project) as process:
        lines = [process.stdout.readline()]
        for number in range(1, 7):
            box.tool_write(str(number), "x\n")
            os.replace(box.spool, f"{box.spool}.1") if number % 2 else None
            lines.append(process.stdout.readline())
        process.send_signal(signal.SIGINT)
        assert (process.stdout.read(), process.wait()) == (b"", 0)
    assert [os.path.basename(json.loads(line)["path"]) for line in lines] == list("0123456")


def test_nothing_is_lost_when_the_spool_rotates_twice_between_looks_or_a_line_is_half_written(box):
    def next_name():
        return os.path.basename(json.loads(process.stdout.readline())["path"])

    box.tool_write("old", "x\n")
    with subprocess.Popen(box.argv("watch", "--json"), stdout=subprocess.PIPE, env=box.env, cwd=box.project) as process:
        try:
            assert next_name() == "old"
            process.send_signal(signal.SIGSTOP)
            for name in "ab":
                box.tool_write(name, "x\n")
                os.replace(box.spool, f"{box.spool}.1")
            box.tool_write("c", "x\n")
            whole = box.spool.read_bytes()
            box.spool.write_bytes(whole[:-20])
            process.send_signal(signal.SIGCONT)
            assert [next_name(), next_name()] == ["a", "b"]
            with box.spool.open("ab") as spool:
                spool.write(whole[-20:])
            assert next_name() == "c"
            box.tool_write("d", "x\n")
            assert next_name() == "d"
        finally:
            process.kill()


def test_it_shows_the_real_clients_changes_under_their_prompt(box, client):
    with watch(box, size=(40, 120)) as terminal:
        terminal.wait_for("following")
        client.play(write(box.project / "a.txt", "WRITTEN\n"), bash("echo APPENDED >> a.txt"), prompt="PROMPTED")
        terminal.wait_for("+APPENDED")
        assert all(text in terminal.text() for text in ("❯ PROMPTED", "+WRITTEN", "$ echo APPENDED"))
