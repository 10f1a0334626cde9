"""Going back after the real client has wrecked a real tree: some packages of Python's own library."""

import json
import shutil
import sysconfig
from pathlib import Path

import pytest
from client import bash, edit, read, subagent, use, write
from interactive import session
from sandbox import PYTHON, ROOT


@pytest.fixture
def library(box):
    for name in ("asyncio", "email", "json", "xml"):
        source = Path(sysconfig.get_path("stdlib"), name)
        shutil.copytree(source, box.project / name, ignore=shutil.ignore_patterns("__pycache__"))
    box.commit({".gitignore": "*.local\n"})
    box.fill({"my.local": "ignored\n", "notes.md": "untracked\n", "json/tool.py": "uncommitted\n"})


def test_three_prompts_go_back_one_by_one_and_the_persons_work_stays(box, client, library):
    tool = box.project / "json/tool.py"
    pictures = [box.picture()]
    client.play(read(tool), edit(tool, "uncommitted", "edited"), write(box.project / "new/file", "x\n"), prompt="edit")
    pictures.append(box.picture())
    formatter = "git ls-files '*.py' | xargs sed -i 's/    /\\t/g'"
    client.play(subagent(), bash(formatter), "formatted", prompt="format", flags=["--continue"])
    pictures.append(box.picture())
    client.play(bash("git reset -q --hard; git clean -qfdx; rm -r xml"), prompt="wreck", flags=["--continue"])
    box.write("mine", "typed afterwards\n")
    mine = {"mine": box.picture()["mine"]}
    assert [turn["prompt"] for turn in box.turns()] == ["wreck", "format", "edit"]
    for picture in reversed(pictures):
        box.restore()
        assert box.picture() == {**picture, **mine}


@pytest.mark.parametrize("matcher", ["as installed", "Edit|Write|MultiEdit|NotebookEdit|Bash"])
def test_what_an_mcp_tool_did_goes_back(box, client, library, matcher):
    settings = json.loads(box.read(box.claude / "settings.json"))
    for event in ("PreToolUse", "PostToolUse") if "|" in matcher else ():
        settings["hooks"][event][0]["matcher"] = matcher
    box.write(box.claude / "settings.json", json.dumps({**settings, "permissions": {"allow": ["mcp__tasks__run"]}}))
    servers = {"mcpServers": {"tasks": {"command": PYTHON, "args": [str(ROOT / "tests/helpers/mcp_server.py")]}}}
    before = box.picture()
    wreck = use("mcp__tasks__run", script="rm -r email; echo more >> notes.md")
    client.play(wreck, flags=["--mcp-config", json.dumps(servers)])
    assert {card["tool"] for card in box.log()} == {"mcp__tasks__run"}
    box.restore()
    assert box.picture() == before


def test_both_hear_of_discarded_work(box, client):
    box.commit({"a": "one\n"})
    box.write("a", "one\nwritten by hand\n")
    model = client.play(bash("git checkout -- a"))
    assert 'discarded uncommitted work that the user wrote in "a"' in model.after(1)
    assert "To bring it back" in model.shown()


@pytest.mark.long
def test_the_dialog_asks_about_each_uncertain_file_in_its_own_words(box, client):
    box.commit({"slow.sh": "sleep 2.5; echo 1 > made; echo 1 > mine\n"})
    box.has_real_clock = True
    with session(client, bash("sh slow.sh"), "all finished", allowed="Bash") as screen:
        screen.expect("all finished")
        screen.submit("/rollback")
        screen.wait_to_show("Choose among the uncertain")
        assert "--" not in "".join(screen.rows()) and "1. Only what is certain" in "".join(screen.rows())
        screen.answer("3", until=lambda: "change to made" in "".join(screen.rows()))
        screen.answer("1", until=lambda: "change to mine" in "".join(screen.rows()))
        screen.answer("2", until=lambda: not (box.project / "made").exists())
        screen.wait_to_show("Restored 1 file")
    assert box.read("mine") == "1\n"
