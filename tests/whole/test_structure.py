"""The module keeps the shape that makes it quick to start and easy to read."""

import ast
import json
import pickle
import re
import symtable

import limits
import pytest
from sandbox import MODULE, PYTHON
from steady import UNHURRIED_SECONDS

import agentdoc_hooks as hooks

SOURCE = MODULE.read_text(encoding="utf-8")
TREE = ast.parse(SOURCE)
PARTS = re.split(r"(?m)^# ## \d+\. (.*?) #+$", SOURCE)
CHAPTERS = dict(zip(["Preamble", *PARTS[1::2]], PARTS[::2]))
MAP = re.findall(r"(?m)^ +\d+\. ([A-Z]\w+(?: line| points| back)?) +(?:(\d+)(?:-(\d+))? )?", hooks.__doc__)


def defined(source):
    symbols = symtable.symtable(source, "section", "exec").get_symbols()
    return {s.get_name() for s in symbols if s.is_assigned() or s.is_imported() or s.is_namespace()}


def used(source):
    def walk(table):
        yield from (s.get_name() for s in table.get_symbols() if s.is_referenced() and s.is_global())
        for child in table.get_children():
            yield from walk(child)

    return set(walk(symtable.symtable(source, "section", "exec")))


def test_a_chapter_uses_only_those_that_the_map_allows():
    titles = list(CHAPTERS)
    assert [title for title, _, _ in MAP] == titles[1:]
    for title, first, last in MAP:
        allowed = {"Preamble", title, *titles[int(first or 0) : int(last or first or 0) + 1]}
        others = set().union(*(defined(CHAPTERS[other]) for other in titles if other not in allowed))
        own = defined(CHAPTERS[title])  # From Python 3.12 on, a comprehension's variable counts as one.
        assert (used(CHAPTERS[title]) - own) & others == set(), title


@pytest.mark.parametrize("chapter", ["Record", "Patch", "Budget", "Documents", "Dispatch"])
def test_no_feature_knows_a_hosts_events_or_payload_fields(chapter):
    fields = {"tool_input", "tool_response", "tool_name", "tool_use_id", "hook_event_name", "transcript_path"}
    texts = {node.value for node in ast.walk(ast.parse(CHAPTERS[chapter])) if isinstance(node, ast.Constant)}
    assert texts & {*fields, *hooks.EVENT_KINDS, *hooks.TOOL_KINDS} == set()


def test_only_the_context_reads_the_environment_and_the_working_directory():
    assert re.findall(r"os\.(?:environ|getenv|getcwd|chdir|path\.expanduser)", SOURCE.replace(hooks.LAUNCHER, "")) == [
        "os.environ",
        "os.chdir",  # The resident worker leaves the folder that it was started in.
    ]


def test_only_one_section_asks_which_system_this_is():
    sections = re.split(r"(?m)^# == ", SOURCE)
    asking = [section.split()[0] for section in sections if re.search(r"\bos\.name\b|sys\.platform", section)]
    assert asking == ["Systems"]


def test_only_the_store_speaks_sql():
    sql = r"SELECT .* FROM|\bUPDATE \w+ SET|PRAGMA|\bWhere\(|database\.(?:run|rows|column|value|write)"
    assert [title for title, source in CHAPTERS.items() if re.search(sql, source)] == ["Store"]


def test_the_time_limits_that_tests_raise_are_the_promised_ones_and_fit_in_each_other():
    assert {name: getattr(hooks, name) for name in limits.SECONDS} == limits.SECONDS
    assert UNHURRIED_SECONDS.keys() <= limits.SECONDS.keys()
    hung = int(re.search(r"HUNG_MS = (\d+)", hooks.BRIDGE_SCRIPT)[1]) / 1000
    assert hooks.EVENT_SECONDS + hooks.LAST_WORD_SECONDS < hung < hooks.HOOK_TIMEOUT
    assert hooks.CHECKPOINT_SECONDS + hooks.HOLD_SECONDS + hooks.GIT_SECONDS < hooks.EVENT_SECONDS
    assert int(re.search(r"QUICK_STEP_MS = (\d+)", hooks.BRIDGE_SCRIPT)[1]) / 1000 == hooks.QUICK_STEP_SECONDS


def test_nothing_is_defined_twice_or_unused():
    names = [getattr(node, "name", None) or getattr(node, "targets", [node])[0] for node in TREE.body]
    names = [name if isinstance(name, str) else name.id for name in names if isinstance(name, (str, ast.Name))]
    assert len(names) == len(set(names))
    needed = set().union(*map(used, CHAPTERS.values()), hooks.__all__, ["__all__"])
    assert set(names) - needed == set()


def test_the_docstring_names_only_what_exists():
    assert [name for name in re.findall(r"`(\w+)`", hooks.__doc__) if not hasattr(hooks, name)] == []


LIST_IMPORTS = """
hooks.main(["hook"])
print(*sys.modules, file=sys.stderr)
os._exit(0)
"""


def test_the_modules_imported_on_the_hot_path(box):
    box.may_fork = False
    box.commit({"a": "one\n", ".ravenclaude/diff-budget.yaml": "red:\n  files: 9\n"})
    box.run("doc", "new", "chat.md")
    floor = box.spawn([PYTHON, "-I", "-S", "-c", "import json, os, sys; print(*sys.modules)"]).out.split()
    loaded = set()

    def send(name, tool=None, **fields):
        loaded.update(box.run(stdin=json.dumps(box.payload(name, tool, **fields)), prelude=LIST_IMPORTS).err.split())

    box.send = send
    send("SessionStart")
    box.prompt()
    box.tool_edit("a", "one", "two").batch()
    box.tool_bash("cat a").batch()
    box.tool_bash("sed -i s/two/2/ a").batch()
    send("Stop")
    costly = {"argparse", "dataclasses", "difflib", "inspect", "logging", "pathlib", "typing", "urllib.request"}
    assert (loaded - set(floor)) & costly == set() and len(box.log()) == 2


@pytest.mark.parametrize("command", hooks.COMMANDS)
def test_every_command_has_help_with_an_example(box, command):
    assert f"example: agentdoc_hooks.py {command}" in box.run(command, "--help").out
    assert f"  {command} " in box.run("--help").out


def test_a_record_behaves_as_a_named_tuple():
    content = hooks.Content("file", mode=1)
    assert content == ("file", b"", 1) == pickle.loads(pickle.dumps(content)) == hooks.Content._make(content)
    assert content._replace(data=b"x")._asdict() == {"kind": "file", "data": b"x", "mode": 1}
    assert repr(content) == "Content(kind='file', data=b'', mode=1)"
    for values, named in [((), {}), ((1, 2, 3, 4), {}), ((1,), {"kind": 1}), ((1,), {"other": 1})]:
        with pytest.raises(TypeError):
            hooks.Content(*values, **named)
