"""What the store keeps, for how long, and what goes first when it is full."""

import os
import time

import pytest
from limits import MB
from sandbox import days_later
from steady import SteadySandbox

NOTHING_IS_YOUNG = "hooks.YOUNG_SECONDS = -1"
BUILD = "mkdir -p out; for n in $(seq {count}); do head -c {size} /dev/urandom > out/$n.o; done"


def texts_size(box):
    return sum(path.stat().st_blocks * 512 for path in (box.cache / ".texts").iterdir())


def neighbour(box, name):
    """Another project of the same person's."""
    other = SteadySandbox(box.root / name, box.bytecode)
    other.env, other.state, other.cache, other.session = box.env, box.state, box.cache, name
    other.prelude = box.prelude
    return other


@pytest.fixture
def lost_draft(box):
    box.commit({".gitignore": "out/\n"})
    box.write("draft.md", "a week's work\n" * 1000)
    box.prompt("tidy up")
    box.tool_bash("rm draft.md")
    box.send("Stop")


@pytest.mark.parametrize("days", [3, 29, 400])
def test_the_last_prompts_can_be_taken_back_after_any_pause(box, lost_draft, days):
    box.prelude = days_later(days) + NOTHING_IS_YOUNG
    box.session = "monday"
    box.send("SessionStart")
    assert [turn["prompt"] for turn in box.turns()] == ["tidy up"]
    box.restore()
    assert box.read("draft.md") == "a week's work\n" * 1000


def test_old_prompts_beyond_the_kept_number_go_with_their_texts(box):
    box.prelude = "hooks.KEPT_TURNS = 2\n"
    box.write("a", "text 0\n")
    for number in range(1, 5):
        box.prompt(f"prompt {number}")
        box.tool_bash(f"echo text {number} > a")
    box.send("Stop")
    box.prelude += days_later(31) + NOTHING_IS_YOUNG
    box.send("SessionStart")
    assert [turn["prompt"] for turn in box.turns()] == ["prompt 4", "prompt 3"]
    assert [bool(box.copies_of(f"text {number}\n")) for number in range(5)] == [False, False, True, True, True]


def test_turns_does_not_offer_what_is_gone(box, lost_draft):
    assert len(box.turns()) == 1
    box.run("purge", "draft.md", "--yes")
    assert box.turns() == []


def test_build_outputs_go_before_the_only_copy_of_a_draft(box, lost_draft):
    box.configure(record={"max_megabytes": 2})
    for _ in range(4):
        box.prompt("build")
        box.tool_script(BUILD.format(count=40, size=20_000))
        box.send("Stop")
    assert texts_size(box) <= 2 * MB
    box.restore("draft.md")
    assert box.read("draft.md") == "a week's work\n" * 1000


def test_builds_in_one_project_do_not_evict_anothers_history(box, lost_draft):
    box.configure(record={"max_megabytes": 2})
    other = neighbour(box, "other")
    other.commit({".gitignore": "out/\n"})
    for _ in range(4):
        other.prompt("build")
        other.tool_script(BUILD.format(count=40, size=20_000))
        other.send("Stop")
    assert box.names(box.restore()["restored"]) == ["draft.md"]


def test_the_spools_rotation_erases_no_history(box, lost_draft):
    box.prelude = "hooks.MAX_SPOOL_BYTES = 2000"
    other = neighbour(box, "other")
    other.prompt()
    for number in range(4):
        other.tool_script(f"for n in 1 2 3 4 5 6 7 8; do echo {number} > $n; done")
    assert b"draft.md" not in box.spool.read_bytes() + box.spool.with_suffix(".jsonl.1").read_bytes()
    assert box.names(box.restore()["restored"]) == ["draft.md"]


def test_the_person_is_told_when_an_only_copy_has_to_go(box):
    box.configure(record={"max_megabytes": 1})
    told = ""
    for number in range(5):
        box.write(f"draft{number}", os.urandom(300_000))
        told += box.prompt().get("systemMessage", "")
        told += box.tool_bash(f"rm draft{number}").result.get("systemMessage", "")
    assert "can no longer be brought back" in told and "draft0" in told
    assert box.names(box.restore()["restored"]) == ["draft4"]


def test_what_is_copied_in_the_background_keeps_within_the_cap(box):
    box.configure(record={"max_megabytes": 2})
    box.fill({f"data/{number}": os.urandom(10_000) for number in range(600)})
    box.send("UserPromptSubmit", prompt="go", prelude="hooks.CHECKPOINT_SECONDS = hooks.COPY_SECONDS = 0")
    box.run("hook", "--finish", box.project)
    while any(box.state.glob("finisher-*")):
        time.sleep(0.05)
    assert 0 < texts_size(box) <= 2 * MB


@pytest.mark.parametrize("damage", [lambda data: bytes(len(data)), lambda data: data[:5]], ids=["zeroed", "cut"])
class TestADamagedCopy:
    TEXT = "the person's own text\n"

    def spoil(self, box, damage):
        for path in box.copies_of(self.TEXT):
            path.write_bytes(damage(self.TEXT.encode()))

    def test_is_made_again_while_the_file_exists(self, box, damage):
        box.write("a", self.TEXT)
        box.prompt()
        self.spoil(box, damage)
        box.prompt()
        box.tool_script("rm a")
        box.restore()
        assert box.read("a") == self.TEXT

    def test_is_never_restored(self, box, damage):
        box.write("a", self.TEXT)
        box.prompt()
        box.tool_script("echo new > a")
        self.spoil(box, damage)
        assert "damaged" in box.restore(status=1)["left"][0]["reason"]
        assert box.read("a") == "new\n"

    def test_does_not_count_as_storing_what_force_removes(self, box, damage):
        box.prompt()
        box.tool_write("a", "the agent's\n")
        box.write("a", self.TEXT)
        box.send("Stop")
        self.spoil(box, damage)
        key = box.restore("--force")["id"]
        assert box.tree() == {}
        box.undo(key)
        assert box.read("a") == self.TEXT


@pytest.mark.parametrize("files", [1, 4], ids=["a file", "a folder"])
def test_what_cannot_fit_by_itself_goes_when_its_day_is_over_and_takes_nothing_with_it(box, lost_draft, files):
    box.configure(record={"max_megabytes": 20})
    other = neighbour(box, "videos")
    other.fill({f"../raw/{number}.mov": os.urandom(24 * MB // files) for number in range(files)})
    other.prompt()
    other.tool_bash("rm -r ../raw")
    other.send("Stop")
    assert texts_size(box) > 24 * MB
    box.prelude = other.prelude = days_later(2) + NOTHING_IS_YOUNG
    other.send("SessionStart")
    assert texts_size(box) < 20 * MB and ".mov" in other.prompt()["systemMessage"]
    box.restore()
    assert box.read("draft.md").startswith("a week's work")
