"""On a disk that ignores letter case and Unicode form, a path is what the disk calls it."""

import unicodedata

import pytest
from sandbox import changed_lines


@pytest.fixture(autouse=True)
def mac_like(box, mount):
    mount(box.project, "ignores-case")


@pytest.mark.parametrize("how", ["tool_bash", "tool_script"])
@pytest.mark.parametrize(
    "command",
    [
        "mv Components tmp && mv tmp components",
        "git mv Components tmp && git mv tmp components",
        "mv Components/Button.js Components/x && mv Components/x Components/button.js",
        "mv Components tmp && mv tmp components && echo more >> components/Card.js",
        "rm -r components",
    ],
)
def test_a_respelling_goes_back_and_that_can_be_undone(box, how, command):
    box.commit({"Components/Button.js": "button\n", "Components/Card.js": "card\n"})
    before = box.picture()
    box.prompt()
    getattr(box, how)(command)
    after = box.picture()
    key = box.restore()["id"]
    assert box.picture() == before != after
    box.undo(key)
    assert box.picture() == after


@pytest.mark.parametrize(
    "stored, given",
    [("README.md", "readme.md"), ("Docs/A.md", "docs/a.md"), (unicodedata.normalize("NFD", "é.md"), "é.md")],
)
def test_a_write_under_another_spelling_is_a_change_of_that_file(box, stored, given):
    box.commit({stored: "old\n"})
    before = box.picture()
    box.prompt()
    box.tool_write(given, "new\n")
    box.send("Stop")
    assert [(card["path"], changed_lines(card)) for card in box.log()] == [
        (str(box.project / stored), ["-old", "+new"])
    ]
    box.restore()
    assert box.picture() == before


def test_a_tracked_folder_that_the_index_spells_otherwise_is_not_ignored(box):
    box.commit({"Source/a.js": "old\n"})
    box.shell("mv Source tmp; mv tmp source")
    box.prompt()
    box.tool_script("echo new > source/a.js; echo new > source/b.js")
    assert box.names(card["path"] for card in box.log()) == ["source/a.js", "source/b.js"]
