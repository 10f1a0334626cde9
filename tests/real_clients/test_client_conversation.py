"""In the real client: the conversation goes back with the files, and the review's remarks reach the model."""

import contextlib
import re
import time

import pytest
from client import Client, bash, install
from interactive import session

pytestmark = pytest.mark.long


def shows(screen, text):
    return lambda: "".join(text.split()) in "".join("".join(screen.rows()).split())


def in_the_box(screen, text):
    return lambda: ["❯", *text.split()] in [row.split() for row in screen.rows() if row.strip()][-4:]


def next_request(screen, client, keys):
    """Send a prompt, and return all that the model gets with it."""
    count = len(client.model.requests)
    screen.type(keys)
    time.sleep(0.3)
    screen.answer("\r", until=lambda: len(client.model.requests) > count)
    return str(client.model.requests[count]["messages"])


@contextlib.contextmanager
def two_prompts(box, client, flags=()):
    box.commit({"a": "one\n", "b": "one\n"})
    steps = [bash("echo two > a"), "first done", bash("echo three | tee a b"), "wombat done"]
    with session(client, *steps, allowed="Bash", flags=flags) as screen:
        screen.expect("first done")
        screen.submit("wreck it")
        screen.expect("wombat done")
        yield screen


def test_the_prompt_returns_to_the_box_and_the_old_conversation_can_be_resumed(box, client):
    with two_prompts(box, client) as screen:
        box.write("b", "three, and mine\n")
        screen.submit("/rollback --back 1")
        screen.wait_to_show("the files and the conversation")
        screen.answer("1", until=shows(screen, "/resume"))
        assert box.read("a") == "two\n"
        screen.wait_for(in_the_box(screen, "wreck it"))
        old = re.search(r"/resume([0-9a-f-]{36})", "".join("".join(screen.rows()).split()))[1]
        sent = next_request(screen, client, ", but gently")
        assert "wreck it, but gently" in sent and "first done" in sent and "wombat" not in sent
        assert sent.count("stays in") == 1 and '"b"' in sent and "Restored" not in sent
        screen.expect("done")
        screen.submit(f"/resume {old}")
        screen.wait_to_show("wombat done")
        sent = next_request(screen, client, "go on")
        assert "wombat" in sent and "the user took back changes" in sent


def test_again_and_back_to_before_the_first_prompt(box, client):
    with two_prompts(box, client) as screen:
        for text, prompt in (("two\n", "wreck it"), ("one\n", "work")):
            screen.submit("/rollback --back 1")
            screen.wait_to_show("the files and the conversation")
            screen.answer("1", until=lambda text=text: box.read("a") == text)
            screen.wait_for(in_the_box(screen, prompt))
            screen.type("\x15")
        assert "first done" not in next_request(screen, client, "anew")


def test_only_the_files(box, client):
    with two_prompts(box, client) as screen:
        screen.submit("/rollback --back 1")
        screen.wait_to_show("Only the files")
        screen.answer("2", until=shows(screen, "Restored 2 files"))
        sent = next_request(screen, client, "go on")
    assert "wombat" in sent and "the user took back changes" in sent


def test_after_a_compaction_one_line_says_why_the_conversation_stays(box, client):
    with two_prompts(box, client) as screen:
        screen.submit("/compact")
        screen.wait_to_show("Compacted")
        screen.submit("/rollback --back 2")
        screen.wait_to_show("as shown")
        screen.answer("1", until=shows(screen, "Restored 2 files"))
        assert shows(screen, "The conversation stays, since that prompt is not in it")()


def test_an_older_client_takes_back_the_files_and_says_why_not_more(box, client):
    with two_prompts(box, Client(box, install("2.1.287"))) as screen:
        screen.submit("/rollback --back 1")
        screen.wait_to_show("as shown")
        screen.answer("1", until=shows(screen, "Restored 2 files"))
        assert shows(screen, "The conversation stays, since this client cannot")()


def test_under_an_organisations_guard(box, client):
    with two_prompts(box, client, ["--managed-settings", '{"permissions": {"deny": ["WebFetch"]}}']) as screen:
        screen.submit("/rollback --back 1")
        screen.wait_to_show("as shown")
        screen.answer("1", until=lambda: box.read("a") == "two\n")
        screen.wait_for(in_the_box(screen, "wreck it"))
        assert "wombat" not in next_request(screen, client, " again")


def test_headless_one_line_says_so_too(box, client):
    box.commit({"a": "one\n"})
    client.play(bash("rm a"))
    assert "only a session in a terminal" in client.play(prompt="/rollback --yes", flags=["--continue"]).result()


@pytest.mark.parametrize("key, text", [("1", "two\n"), ("2", "three\n")], ids=["yes", "no"])
def test_after_the_persons_own_rewind_it_offers_to_take_back_the_commands(box, client, key, text):
    with two_prompts(box, client) as screen:
        screen.submit("/rewind")
        screen.wait_to_show("(current)")
        screen.type("\x1b[A")
        time.sleep(0.3)
        screen.answer("\r", until=shows(screen, "Restore conversation"))
        screen.answer("\r", until=shows(screen, "The rewind has left"))
        assert box.read("a") == "three\n"
        screen.answer(key, until=shows(screen, "Restored 2 files" if key == "1" else "Nothing was changed"))
        assert box.read("a") == text
        screen.wait_for(in_the_box(screen, "wreck it"))
        sent = next_request(screen, client, " again")
    assert "wreck it again" in sent and "wombat" not in sent and "took back" not in sent


@pytest.mark.parametrize("columns", [80, 160])
def test_remarks_in_the_pane_land_in_the_prompt_box(box, client, columns):
    box.commit({"a": "".join(f"{number}\n" for number in range(30))})
    steps = [bash("sed -i 's/^3$/first/; s/^25$/second/' a"), "all finished"]
    with session(client, *steps, allowed="Bash", size=(40, columns)) as screen:
        screen.expect("all finished")
        screen.submit("/changes")
        screen.wait_to_show("hunk 1 of 2")
        screen.answer("c", until=shows(screen, "Remark"))
        screen.submit("it's $odd")
        screen.wait_to_show("Your remark goes")
        screen.answer("n", until=shows(screen, "hunk 2 of 2"))
        screen.answer("x", until=shows(screen, "Why?"))
        screen.submit("not asked for")
        screen.wait_to_show("as shown")
        screen.answer("1", until=shows(screen, "hunk 1 of 1"))
        screen.answer("q", until=shows(screen, "My remarks"))
        sent = next_request(screen, client, "Thanks.").replace("\\'", "'")
    assert sent.count("a:4: it's $odd") == sent.count("a:26 (I dropped this): not asked for") == 1


def test_keeping_everything_asks_and_can_be_taken_back(box, client):
    box.commit({"a": "one\n", "b": "one\n"})
    with session(client, bash("echo two | tee a b"), "all finished", allowed="Bash") as screen:
        screen.expect("all finished")
        screen.submit("/changes")
        screen.wait_to_show("2 files to review")
        screen.answer("e", until=shows(screen, "Keep all of it?"))
        screen.answer("1", until=shows(screen, "Nothing is new"))
        screen.answer("z", until=shows(screen, "2 files to review"))
        screen.answer("a", until=shows(screen, "1 file to review"))


def test_a_remark_from_the_terminal_reaches_the_model_once(box, client):
    box.commit({"a": "one\n"})
    client.play(bash("echo two > a"))
    box.run("review", "remark", "a", "--text", "why two?")
    assert "in their own words:\n- a:1: why two?" in client.play("because", flags=["--continue"]).after(0)
    assert "why two" not in client.play("fine", flags=["--continue"]).after(0)
