import os
import time

import limits
import pytest
from sandbox import changed_lines

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nb3BlbnNzaC1rZXktdjEAAAAAhunter2\n-----END OPENSSH PRIVATE KEY-----\n"


def snapshots(box):
    return {path.name: path.read_bytes() for path in (box.cache / box.session).glob("*")}


def test_both_sides_are_copied_in_diffiers_layout(box):
    created, edited = box.tool_write("a.txt", "a\r\n"), box.tool_edit("a.txt", "a", "b")
    assert snapshots(box) == {
        f"{created.id}.absent": b"",
        f"{created.id}.after": b"a\r\n",
        edited.id: b"a\r\n",
        f"{edited.id}.after": b"b\r\n",
    }


@pytest.mark.parametrize("extra, suffixes, kind", [(0, {"", ".after"}, "modified"), (1, {".toolarge"}, "too-large")])
def test_the_size_limit_from_both_sides(box, extra, suffixes, kind):
    box.write("big.txt", "a\n".ljust(limits.MAX_SNAPSHOT_BYTES + extra, "x"))
    call = box.tool_edit("big.txt", "a", "b")
    assert snapshots(box).keys() == {call.id + suffix for suffix in suffixes}
    assert [(card["kind"], changed_lines(card)) for card in box.log()] == [(kind, ["-a", "+b"])]


def test_the_store_is_private(box):
    box.write("a.txt", "a").chmod(0o777)
    box.send("SessionStart", prelude="os.umask(0)")
    box.tool_edit("a.txt", "a", "b")
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in box.home.rglob("*")} == {
        (True, 0o700),
        (False, 0o600),
    }


@pytest.mark.parametrize("identifier", ["../../../escaped", "..", "x.after", "a/b", "é" * 300, "a\0b"])
def test_an_id_never_leaves_the_folder(box, identifier):
    box.session = identifier
    box.tool_write("a.txt", "a\n", tool_use_id=identifier)
    assert {path.parent.parent for path in box.root.rglob("*.after")} == {box.cache}
    assert [changed_lines(card) for card in box.log()] == [["+a"]]


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink("/dev/zero", path)])
def test_something_that_is_no_file_does_not_hang(box, make):
    make(box.project / "odd")
    box.begin("Write", {"file_path": str(box.project / "odd"), "content": "a"}).end()
    assert [card["kind"] for card in box.log()] == ["error"]


@pytest.mark.parametrize("name", [".env", "app/.ENV.local", "id_rsa", "tls/server.key", ".aws/credentials", ".netrc"])
def test_a_secret_file_is_noted_but_its_text_is_stored_nowhere(box, name):
    box.tool_write(name, "A=hunter2\n")
    box.tool_edit(name, "hunter2", "hunter2, again").batch()
    assert [(card["kind"], card["diff"]) for card in box.log()] == [("secret", None)] * 2
    assert b"hunter2" not in box.stored()


def test_a_secrets_name_may_vary_at_its_start_its_end_and_within(box):
    names = ["prod.tfvars", "id_ed25519_work", "secrets.yaml", "service-account-1.json", "a-firebase-adminsdk-b.json"]
    for name in names:
        box.tool_write(name, "hunter2\n")
    assert [card["kind"] for card in box.log()] == ["secret"] * len(names)
    assert b"hunter2" not in box.stored()


def test_a_private_key_is_secret_under_any_name(box):
    box.tool_write("notes.txt", KEY)
    box.tool_edit("notes.txt", "hunter2", "hunter2x")
    box.write("other.txt", "here\n")
    box.tool_edit("other.txt", "here", KEY)
    assert [card["kind"] for card in box.log()] == ["secret"] * 3
    assert b"hunter2" not in box.stored()


@pytest.mark.parametrize("link, target", [("config", ".env"), (".env", "config")])
def test_a_secret_is_secret_through_a_symlink(box, link, target):
    (box.project / link).symlink_to(box.write(target, "A=hunter2\n"))
    box.tool_edit(link, "hunter2", "hunter2x")
    assert [(card["kind"], card["path"]) for card in box.log()] == [("secret", str(box.project / target))]
    assert b"hunter2" not in box.stored()


def test_what_only_resembles_a_secret_is_recorded(box):
    box.configure(record={"not_secrets": ["fixtures/*.pem"]})
    for name in (".env.example", "id_rsa.pub", "secrets.py", "credentials.ts", "fixtures/ca.pem"):
        box.tool_write(name, 'HEADER = "-----BEGIN PRIVATE KEY-----"\n')
    assert {card["kind"] for card in box.log()} == {"created"}


def test_a_session_start_prunes_at_two_days(box):
    for name, hours in (("old", 49), ("young", 47)):
        box.write(box.cache / name / "copy", "x")
        os.utime(box.cache / name, (0, time.time() - hours * 3600))
    box.send("SessionStart")
    assert [path.name for path in box.cache.glob("[!.]*")] == ["young"]


def test_the_size_cap_drops_the_oldest_first_even_within_a_session(box):
    box.configure(record={"max_megabytes": 1})
    calls = [box.tool_write("a.txt", str(number) * 300_000) for number in range(6)]
    kept = [f"{call.id}.after" in snapshots(box) for call in calls]
    assert kept[:2] == [False] * 2 and kept[-2:] == [True] * 2


@pytest.mark.parametrize("closing", ["PostToolBatch", "UserPromptSubmit", "Stop", "SessionEnd", "SessionStart"])
def test_a_denied_call_leaves_neither_copy_nor_card(box, closing):
    box.begin("Write", {"file_path": str(box.write("a.txt", "a\n")), "content": "b\n"})
    box.turn = "next"
    box.send(closing)
    assert (snapshots(box), box.log("--all")) == ({}, [])


def test_an_interrupted_call_that_wrote_gets_an_uncertain_card(box):
    box.begin("Write", {"file_path": str(box.write("a.txt", "a\n")), "content": "b\n"})
    box.write("a.txt", "b\n")
    box.prompt()
    assert [(changed_lines(card), card["uncertain"]) for card in box.log()] == [(["-a", "+b"], True)]


def test_a_running_call_outlives_a_mid_turn_prompt_and_another_agents_step(box):
    box.prompt()
    call = box.begin("Write", {"file_path": str(box.write("a.txt", "a\n")), "content": "b\n"})
    box.send("UserPromptSubmit", prompt="and hurry")
    box.send("PostToolBatch", agent_id="helper", tool_calls=[])
    box.write("a.txt", "b\n")
    call.end()
    assert [(changed_lines(card), card["uncertain"]) for card in box.log()] == [(["-a", "+b"], False)]


def test_a_save_while_the_dialog_is_open_is_not_put_down_to_the_agent(box):
    path = box.write("a.txt", "a\r\n")
    call = box.begin("Edit", {"file_path": str(path), "old_string": "a", "new_string": "b"})
    box.write("a.txt", "b\r\nmine\r\n")
    call.end({"originalFile": "a\nmine\n"})
    assert [changed_lines(card) for card in box.log()] == [["-a\r", "+b\r"]]


def test_a_formatter_that_runs_after_our_hook_gets_a_card_of_its_own(box):
    call = box.tool_write("a.py", "x=1\n")
    box.write("a.py", "x = 1\n")
    call.batch()
    assert [changed_lines(card) for card in box.log()] == [["+x=1"], ["-x=1", "+x = 1"]]


def test_a_gap_in_the_record_is_flagged(box):
    box.tool_write("a.txt", "a\n").batch()
    box.write("a.txt", "a\noutside\n")
    box.tool_edit("a.txt", "a", "b")
    assert "something else changed this file" in box.log()[1]["notes"][0]


def test_with_recording_off_no_text_is_stored(box):
    box.configure(record={"mode": "off"})
    box.tool_write("a.txt", "unrecorded\n").batch()
    assert not box.spool.exists() and b"unrecorded" not in box.stored()
