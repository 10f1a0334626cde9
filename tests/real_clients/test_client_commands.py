"""The slash commands, and what the bridge draws, in the real client."""

from client import bash, write
from interactive import session


def test_headless_commands_print_and_take_no_model_turn(box, client):
    box.commit({"a": "one\n"})
    client.play(bash("echo two > a"), prompt="count on")
    for prompt, expected in {
        "/changes": "+two",
        "/budget": "GREEN",
        "/agentdoc turns": "count on",
        "/agentdoc log --grep 'unclosed": "no closing quotation",
        "/rollback": "nothing was changed",
        "/rollback --help": "--back",
    }.items():
        model = client.play(prompt=prompt)
        assert expected in model.result() and not model.requests and box.read("a") == "two\n"


def test_after_a_rollback_the_model_gets_the_note_and_none_of_the_text(box, client):
    box.commit({"a": "one\n"})
    client.play(bash("rm a"), prompt="tidy up")
    assert "Restored 1 file" in client.play(prompt="/rollback --yes", flags=["--continue"]).result()
    assert box.tree() == {"a": (b"one\n", 0o100644)}
    sent = str(client.play("fine", flags=["--continue"]).requests)
    assert sent.count("the user took back") == 1 and "Restored 1 file" not in sent


def test_rollback_picks_a_prompt_shows_the_preview_and_asks(box, client):
    box.commit({"a": "one\n"})
    steps = [bash("echo two > a"), "first done", bash("echo three > a"), "second done"]
    with session(client, *steps, allowed="Bash") as screen:
        screen.expect("first done")
        screen.submit("once more")
        screen.expect("second done")
        screen.submit("/rollback")
        screen.expect("which prompt")
        screen.answer("2", until=lambda: "asshown" in "".join(screen.text().split()))
        assert "work" in screen.text() and box.read("a") == "three\n"
        screen.answer("1", until=lambda: box.read("a") == "one\n")
    assert len(client.model.requests) == 4


def test_the_pane_moves_between_changes_and_undoes_one(box, client):
    box.commit({"a": "one\n", "b": "two\n"})
    with session(client, bash("echo 1 > a"), bash("echo 2 > b"), "all finished", allowed="Bash") as screen:
        screen.expect("all finished")
        screen.submit("/changes")
        screen.wait_to_show("2 files to review")
        screen.answer("n", until=lambda: any("b  hunk 1 of 1" in row for row in screen.rows()))
        screen.type("u")
        screen.expect("as shown")
        screen.answer("1", until=lambda: box.read("b") == "two\n")
    assert box.read("a") == "1\n"


def test_the_pane_keeps_one_hunk_and_drops_another(box, client):
    box.commit({"a": "".join(f"{number}\n" for number in range(30))})
    with session(client, bash("sed -i 's/^3$/kept/; s/^25$/dropped/' a"), "all finished", allowed="Bash") as screen:
        screen.expect("all finished")
        screen.submit("/changes")
        screen.wait_to_show("hunk 1 of 2")
        screen.answer("k", until=lambda: any("hunk 1 of 1" in row for row in screen.rows()))
        screen.type("d")
        screen.expect("as shown")
        screen.answer("1", until=lambda: "dropped" not in box.read("a"))
        screen.wait_to_show("Nothing is new")
    assert "kept" in box.read("a")


def test_the_pane_shows_what_a_drop_would_do_and_has_the_keys_again_afterwards(box, client):
    box.commit({"a": "one\n", "b": "two\n"})
    with session(client, bash("echo 1 > a; echo 2 > b"), "all finished", allowed="Bash", size=(50, 160)) as screen:
        screen.expect("all finished")
        screen.submit("/changes")
        screen.wait_to_show("2 files to review")
        screen.answer("d", until=lambda: any("as shown" in row for row in screen.rows()))
        screen.wait_to_show("+one")
        screen.answer("1", until=lambda: box.read("a") == "one\n")
        screen.wait_to_show("1 file to review")
        screen.answer("k", until=lambda: any("Nothing is new" in row for row in screen.rows()))
    assert box.read("b") == "2\n"


def test_in_a_narrow_terminal_the_pane_shows_the_hunk_that_the_keys_act_on(box, client):
    box.commit({"a": "one\n"})
    steps = [bash("for name in a b c d e f g h; do echo new > $name; done"), "all finished"]
    with session(client, *steps, allowed="Bash", size=(40, 80)) as screen:
        screen.expect("all finished")
        screen.submit("/changes")
        screen.wait_to_show("8 files to review")
        screen.wait_to_show("hunk 1 of 1")
        assert any("│" in row and "+new" in row for row in screen.rows())


def test_a_diff_under_a_command_and_a_band_while_the_budget_is_not_green(box, client):
    box.configure(client={"band": True})
    box.commit({"a": "quokka\n", "script": "echo wombat > a"})
    steps = [bash("sh script"), write(box.project / "big", "x\n" * 500), "all finished"]
    with session(client, *steps, allowed="Bash,Write") as screen:
        screen.wait_to_show("Diff budget yellow")
        assert "quokka" in screen.text() and "wombat" in screen.text()
        screen.submit("/rollback --yes")
        screen.wait_for(lambda: not any("Diff budget yellow" in row for row in screen.rows()))
    assert "quokka" not in str(client.model.requests)


def test_the_band_goes_when_a_raise_is_approved_in_another_terminal(box, client):
    box.configure(budget={"mode": "enforce"})
    box.commit()
    with session(client, bash("seq 900 > big"), "all finished", allowed="Bash") as screen:
        screen.wait_to_show("all finished")
        screen.wait_to_show("Diff budget red")
        box.run("budget", "approve", "--loc", "1000", "--why", "needed")
        screen.wait_for(lambda: not any("Diff budget red" in row for row in screen.rows()))


def test_both_can_be_switched_off(box, client):
    box.configure(client={"diffs": False, "band": False}, budget={"mode": "enforce"})
    box.commit({"a": "quokka\n", "script": "echo wombat > a; seq 500 > big"})
    with session(client, bash("sh script"), "all finished", allowed="Bash") as screen:
        screen.wait_for(lambda: not client.model.steps)
        screen.type("/budget")
        screen.answer("\r", until=lambda: "YELLOW" in screen.text())
        assert "wombat" not in screen.text() and "Diffbudgetyellow" not in "".join(screen.text().split())


def test_in_the_smallest_terminal_the_pane_starts_with_the_changed_lines(box, client):
    box.commit({"a": "".join(f"{number}\n" for number in range(30))})
    with session(client, bash("sed -i s/^9$/nine/ a"), "all finished", allowed="Bash", size=(24, 80)) as screen:
        screen.expect("all finished")
        screen.submit("/changes")
        screen.wait_to_show("hunk 1 of 1")
        screen.wait_for(lambda: any("│" in row and "-9" in row for row in screen.rows()))
