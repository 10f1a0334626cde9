"""The rules for shortening the notice that are hard to stage in the client."""

import json

import pytest

WORDING = (
    "Note: {} changed on disk since you last read it. That's usually deliberate, so take it as the current state rather"
    " than reverting it; if the change looks wrong, say so rather than undoing it yourself — otherwise no need to call"
    " it out. Here are the relevant changes (shown with line numbers):\n1\t1"
)


def notice(box, wording=WORDING, **agent):
    payload = {"session_id": box.session, "cwd": str(box.project), "text": wording.format(box.project / "a"), **agent}
    return json.loads(box.run("BridgeNotice", stdin=json.dumps(payload)).out or "{}").get("text")


@pytest.fixture
def edited(box):
    box.tool_write("a", "one\n").batch()
    return box.tool_bash("sed -i s/one/1/ a")


def test_the_short_form(box, edited):
    edited.batch()
    assert (
        notice(box) == f"Note: your command `sed -i s/one/1/ a` changed {box.project}/a, so your copy of it is stale."
    )


def test_only_for_the_same_agent_and_the_next_request(box, edited):
    edited.batch()
    assert notice(box, agent_id="other") is None
    box.tool_bash("true").batch()
    assert notice(box) is None


@pytest.mark.parametrize(
    "wording",
    [
        "Note: {} was modified.\n1\t1",
        WORDING[:60],
        "Note: {} changed on disk since you last read it. shown with line numbers):\n",
    ],
)
def test_other_wording_passes_through_and_nothing_grows(box, wording):
    box.tool_write("a", "one\n")
    box.tool_bash("sed -i s/one/1/ a # " + "long " * 20).batch()
    assert notice(box, wording) is None


def test_not_while_a_background_command_runs(box):
    box.begin("Bash", {"command": "sleep 9", "run_in_background": True}).end({"backgroundTaskId": "b1"})
    box.tool_write("a", "one\n")
    box.tool_bash("sed -i s/one/1/ a").batch()
    assert notice(box) is None


def test_not_when_someone_got_in_before_our_copy_of_the_write(box):
    call = box.begin("Write", {"file_path": str(box.project / "a"), "content": "one\n"})
    box.write("a", "one\noutside\n")
    call.end()
    box.tool_bash("sed -i s/one/1/ a").batch()
    assert notice(box) is None


def test_mode_off(box, edited):
    box.configure(notice={"mode": "off"})
    assert notice(box) is None
