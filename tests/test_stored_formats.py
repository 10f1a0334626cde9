"""What release 0.1.0 stored and registered. Every later release must open it, so these texts never change."""

import json

from sandbox import MODULE, changed_lines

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
