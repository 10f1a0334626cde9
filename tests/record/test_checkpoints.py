"""Checkpoints under strain: no change goes without a card, and each card names the right command."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from sandbox import UNPRIVILEGED, changed_lines


def test_parallel_subagents_each_get_their_own_cards(box):
    box.commit()
    box.prompt()

    def work(agent):
        for step in range(3):
            box.tool_bash(f"echo x > {agent}-{step}", agent_id=agent)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, "abcdefgh"))
    cards = box.log()
    assert len(cards) == 24
    assert [card for card in cards if card["command"] != f"echo x > {box.names([card['path']])[0]}"] == []


def test_overlapping_commands_of_two_sessions_are_not_mixed_up(box):
    box.commit({"ours": "0\n", "theirs": "0\n"})
    box.prompt()
    call = box.begin("Bash", {"command": "npm run format"})
    box.tool_bash("echo 1 > theirs", session_id="other", prompt_id="theirs")
    box.write("ours", "1\n")
    call.end()
    box.restore("--session", box.session)
    assert (box.read("ours"), box.read("theirs")) == ("0\n", "1\n")


def test_changes_that_there_is_no_time_to_store_are_recorded_later(box):
    box.commit({f"f{number}": "old\n" for number in range(20)})
    before = box.tree()
    box.prompt()
    call = box.begin("Bash", {"command": "npm run task"})
    box.shell("sed -i s/old/new/ f*")
    slow = "hooks.CHECKPOINT_SECONDS = hooks.COPY_SECONDS = 1e-9"
    box.send("PostToolUse", "Bash", **call.fields, prelude=slow)
    box.restore()
    assert box.tree() == before


@pytest.mark.parametrize("script", ["rm -r src", "rm src/*/*", "rm -r src; echo x > src", "mv src/d1 lib; rm -r src"])
def test_a_vast_deletion_is_recorded_a_part_at_a_time_and_comes_back_whole(box, script):
    box.commit({f"src/d{number % 3}/{number}": f"{number}\n" for number in range(20)})
    before = box.tree()
    box.prompt()
    box.prelude = "hooks.MIN_DELETIONS = 6; hooks.DELETIONS_PER_SECOND = 0; hooks.start_finisher = lambda *_: None"
    box.tool_script(script)
    deleted = "SELECT count(*) FROM change WHERE new_kind = 'absent' AND path NOT IN (SELECT moved_from FROM change)"
    assert box.sql(deleted) == [(6,)]
    box.run("hook", "--finish", box.project)
    assert box.sql("SELECT count(DISTINCT call), min(call) > 0, max(doubt) FROM change") == [(1, 1, "")]
    box.prelude = ""
    box.restore()
    assert box.tree() == before


def test_with_a_read_only_cache_a_change_still_gets_its_card(rough_box):
    box = rough_box
    box.prelude = UNPRIVILEGED
    box.commit({"a": "one\n"})
    box.cache.mkdir(parents=True, mode=0o500)
    box.prompt()
    box.tool_script("echo two > a")
    assert box.names(card["path"] for card in box.log()) == ["a"]


def test_a_large_first_copy_is_finished_outside_the_hook(box):
    box.fill({f"d{number % 9}/{number}": f"{number}\n" for number in range(60)})
    slow = "hooks.CHECKPOINT_SECONDS = hooks.COPY_SECONDS = 1e-9"
    box.send("UserPromptSubmit", prelude=slow)
    end = time.monotonic() + 60
    while len(list(box.cache.glob(".texts/[0-9a-f]*"))) < 60 or list(box.state.glob("finisher*")):
        assert time.monotonic() < end
        time.sleep(0.05)


def test_a_second_session_stores_no_text_again(box):
    box.commit({f"f{number}": f"{number}\n" for number in range(20)})
    box.prompt()
    stored = sorted(box.cache.glob(".texts/*"))
    box.session = "second"
    box.prompt()
    box.tool_script("true")
    assert sorted(box.cache.glob(".texts/*")) == stored


def test_ignored_files_can_be_kept_out_of_the_store(box):
    box.configure(record={"ignored": False})
    box.commit({".gitignore": "*.local\n", "my.local": "private words\n"})
    box.prompt()
    box.tool_script("echo more >> my.local")
    assert b"private words" not in box.stored()


def test_in_the_home_folder_only_named_files_are_watched_and_the_person_is_told_once(box):
    box.project = box.home
    box.write("diary", "private words\n")
    assert "only files that the agent names" in box.prompt()["systemMessage"]
    assert box.tool_bash("echo x > named").result == {}
    assert box.names(card["path"] for card in box.log()) == ["named"]
    assert b"private words" not in box.stored()


def test_a_secret_that_is_written_through_a_computed_path_is_not_stored(box):
    box.commit()
    box.tool_bash("echo DB=swordfish >> $(git rev-parse --show-toplevel)/.env; echo 1 > x")
    assert b"swordfish" not in box.stored()


def test_a_rename_of_letter_case_alone_goes_back_whole(box):
    box.commit({"a.js": "one\n"})
    box.tool_bash("mv a.js A.js")
    box.undo()
    assert list(box.tree()) == ["a.js"]


def test_undoing_a_turn_passes_over_an_earlier_turns_background_command(box):
    box.commit({"a": "0\n", "b": "0\n"})
    box.prompt("serve")
    box.start_server()
    box.send("Stop", background_tasks=[{"id": "b1"}])
    box.prompt("edit")
    box.tool_edit("a", "0", "1").batch()
    box.write("served", "x\n")
    box.tool_bash("echo 1 > b")
    box.undo("--turn")
    assert (box.read("a"), box.read("b"), box.read("served")) == ("0\n", "0\n", "x\n")


def test_a_command_that_seemed_only_to_read_delays_its_card_and_never_loses_it(box):
    box.commit({"a": "one\n"})
    box.prompt()
    call = box.begin("Bash", {"command": "cat a"})
    time.sleep(0.03)
    box.write("a", "two\n")
    time.sleep(0.03)
    call.end()
    box.send("Stop")
    assert [(card["uncertain"], *changed_lines(card)) for card in box.log()] == [(True, "-one", "+two")]


@pytest.mark.parametrize("back", [1, 2])
def test_turns_lists_the_prompts_that_changed_files(box, back):
    for name in ("first", "second"):
        box.prompt(name)
        box.tool_write(name, "1\n2\n")
    box.prompt("a question")
    box.restore("--back", back)
    rows = [json.dumps([turn[key] for key in ("prompt", "back", "files", "added", "undone")]) for turn in box.turns()]
    first = '["first", 1, 1, 2, false]' if back == 1 else '["first", null, 1, 2, true]'
    assert rows == ['["second", null, 1, 2, true]', first]
