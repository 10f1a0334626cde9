"""What release 0.1.0 stored and registered. Every later release must open it, so these texts never change."""

import json
import subprocess

import pytest
from client import Client, bash, edit, read, use, write
from sandbox import MODULE, PYTHON, ROOT, changed_lines

import agentdoc_hooks as hooks

LAUNCHER = (
    'exec 2>/dev/null; f="$HOME/.claude/hooks/agentdoc_hooks.py"; c=$HOME/.cache/agentdoc; python3 -I -S -X utf8 -c '
    "'import gc,os,sys;from _frozen_importlib_external import SourceFileLoader as L;gc.disable();os.umask(63);"
    '_,f,sys.pycache_prefix=sys.argv;c=L("m",f).get_code("m");sys.pycache_prefix=None;'
    'g={"__name__":"agentdoc_hooks","__file__":f};exec(c,g);g["main"](["hook"]);os._exit(0)\' "$f" "$c/.bytecode"'
)
RECORD = (
    '{"hook_event_name":"FileChange","session_id":"s","cwd":"ROOT","tool_name":"Bash","tool_use_id":"t-1","ts":1,'
    '"agentdoc":{"format":1,"root":"ROOT","feeds":["ROOT"],"turn":"p","command":"sed","before":"file","after":"file",'
    '"before_mode":33261,"after_mode":33188,"path":"ROOT/a"}}\n'
)


def test_a_change_of_format_1_is_shown_under_the_same_id_and_undone(box):
    box.write(box.spool, RECORD.replace("ROOT", str(box.project)))
    for path, text in ((box.cache / "s/t-1", "old\n"), (box.cache / "s/t-1.after", "new\n"), ("a", "new\n")):
        box.write(path, text).chmod(0o644)
    assert [(card["id"], changed_lines(card)) for card in box.log()] == [("0115b4be", ["-old", "+new"])]
    box.run("undo", "--yes")
    assert box.tree() == {"a": (b"old\n", 0o100755)}


def test_a_document_of_format_1_keeps_its_snapshot(box):
    path = str(box.write("chat.md", "seen\nnew\n"))
    followed = json.dumps({"format": 1, "documents": {path: {}}})
    box.write(box.state / f"documents/project-{hooks.digest(str(box.project))}.json", followed)
    box.write(box.state / f"documents/{hooks.digest(path)}.snapshot", "seen\n")
    assert " seen\n+new\n" in box.prompt()["additionalContext"]


def test_the_first_launchers_loader_still_runs_and_is_upgraded(box):
    box.write(box.claude / "hooks/agentdoc_hooks.py", MODULE.read_bytes())
    entry = {"hooks": [{"type": "command", "command": LAUNCHER}]}
    box.write(box.claude / "settings.json", json.dumps({"hooks": {"PreToolUse": [entry]}}))
    box.spawn(["sh", "-c", LAUNCHER], json.dumps(box.payload("SessionStart")))
    box.run("install")
    assert len(box.records()) == len(json.loads(box.read(box.claude / "settings.json"))["hooks"]["PreToolUse"]) == 1


SESSION = (
    '{"format":1,"calls":{"t":{"origin":{"hook_event_name":"FileChange","cwd":"ROOT","session_id":"session-1",'
    '"tool_name":"Bash","tool_use_id":"t"},"detail":{"root":"ROOT","feeds":["ROOT"],"turn":"p","prompt":"",'
    '"command":"date > a"},"began":4e9,"folders":[],"roots":[],"notes":[],"doubt":"","count":0,"moves_unseen":false}}}'
)
VIEW = '{"format":1,"files":{"ROOT/a":["absent","absent","",0,true]},"repos":{},"time":1.5}'


def test_a_command_that_began_before_an_upgrade_is_recorded_after_it(box):
    box.write(box.state / "sessions/session-1.json", SESSION.replace("ROOT", str(box.project)))
    box.write(box.cache / "session-1.scan/view.json", VIEW.replace("ROOT", str(box.project)))
    box.write("a", "now\n")
    box.send("PostToolUse", "Bash", tool_use_id="t", tool_input={"command": "date > a"})
    assert [(card["kind"], card["uncertain"], changed_lines(card)) for card in box.log()] == [
        ("created", False, ["+now"])
    ]


@pytest.fixture
def first_release(box):
    """Run release 0.1.0 itself, taken from this repository's history."""
    found = subprocess.run(["git", "-C", ROOT, "show", "b49ac23:agentdoc_hooks.py"], capture_output=True)
    if found.returncode:
        pytest.skip("this checkout lacks the commit of release 0.1.0")
    path = box.write(box.root / "old/agentdoc_hooks.py", found.stdout)

    def run(*arguments):
        done = box.spawn([PYTHON, "-I", path, *arguments])
        assert done.returncode == 0, done.err
        return done.out

    return run


def day_of(box, client):
    client.play(
        read(box.project / "a"),
        edit(box.project / "a", "one", "two"),
        write(box.project / "new", "new\n"),
        bash("sed -i s/bee/wasp/ b && rm c"),
    )


FILES = {"a": "one\n", "b": "bee\n", "c": "sea\n"}


@pytest.mark.parametrize("command", [["undo", "--turn"], ["restore"]], ids=" ".join)
def test_what_the_first_release_recorded_keeps_its_ids_and_goes_back(box, first_release, client_binary, command):
    box.commit(FILES)
    before = box.tree()
    first_release("install")
    day_of(box, Client(box, client_binary))
    old = [json.loads(line) for line in first_release("log", "--json").splitlines()]
    assert len(old) == 4
    assert [{key: card[key] for key in old[0]} for card in box.log()] == old
    box.run(*command, "--yes")
    assert box.tree() == before


def test_the_first_releases_entries_and_bridge_run_this_module(box, first_release, client_binary):
    box.commit({**FILES, "tabs": "if a:\n\tb()\n"})
    before = box.tree()
    first_release("install")
    box.write(box.claude / "hooks/agentdoc_hooks.py", MODULE.read_bytes())
    tabs = box.project / "tabs"
    unmatched = use("NotebookRead", notebook_path="x")
    steps = [read(tabs), edit(tabs, "if a:\n    b()", "if a:\n    c()"), unmatched, bash("find . -name c | xargs rm")]
    Client(box, client_binary).play(*steps)
    assert box.read(tabs) == "if a:\n\tc()\n"
    box.restore()
    assert box.tree() == before


def test_an_old_vendored_copy_and_this_one_share_a_store(box, first_release, client):
    first_release("install", "--project")
    client.trust_project()
    box.commit(FILES)
    before = box.tree()
    day_of(box, client)
    assert box.names(card["path"] for card in box.log()) == ["a", "b", "c", "new"]
    assert len(first_release("log", "--json").splitlines()) == 4
    box.restore()
    assert box.tree() == before
