"""Stated limits, each from both sides. Those on payloads, snapshots, patches and settings are with their topics."""

import json

import limits
import pytest
from sandbox import changed_lines
from test_yaml import read as read_yaml

import agentdoc_hooks as hooks

both_sides = pytest.mark.parametrize("over", [0, 1])


@pytest.mark.long
@both_sides
def test_the_size_of_a_document(box, over):
    text = "---\nagent_doc_format: inline\n---\n" + "An earlier line of the conversation.\n".rjust(500, "x") * 10_000
    box.write("chat.md", text)
    box.prompt("see chat.md")
    box.send("Stop")
    box.write("chat.md", text + "\nWhy?\n".rjust(limits.MAX_SNAPSHOT_BYTES + over - len(text), " "))
    reply = box.prompt()
    assert ("Why?" in reply["additionalContext"]) != over
    assert ("over the limit of 5 MB" in reply.get("systemMessage", "")) == over
    assert box.run("diff", "chat.md", status=None).returncode == (3 if over else 0)


@both_sides
def test_the_number_of_documents_for_one_prompt(box, over):
    names = [f"chat{number}.md" for number in range(limits.MAX_REPORTS + over)]
    for name in names:
        box.write(name, "---\nagent_doc_format: inline\n---\nWhy?\n")
    assert box.prompt(" ".join(names))["additionalContext"].count("the user changed") == limits.MAX_REPORTS
    assert (names[-1] in box.send("Stop").get("systemMessage", "")) == over
    assert box.prompt().get("additionalContext", "").count("the user changed") == over


NESTED_YAML = {
    "mappings": lambda depth: "".join(" " * level + "a:\n" for level in range(depth)) + " " * depth + "b: 1",
    "lists": lambda depth: "a:\n" + "- " * (depth - 1) + "b",
    "brackets": lambda depth: "a: " + "[" * depth + "b" + "]" * depth,
}


@pytest.mark.parametrize("nested", NESTED_YAML.values(), ids=NESTED_YAML)
def test_the_nesting_of_yaml(nested):
    assert '"b"' in json.dumps(read_yaml(nested(limits.MAX_YAML_DEPTH)))
    with pytest.raises(hooks.Problem, match="nested more than 20 deep"):
        read_yaml(nested(limits.MAX_YAML_DEPTH + 1))


@both_sides
@pytest.mark.parametrize("opener, closer", [("echo $(", ")"), ('echo "$(', ')"'), ("cat <(", ")"), ("nice ", "")])
def test_the_nesting_of_a_command(box, opener, closer, over):
    depth = limits.MAX_SHELL_DEPTH + over
    command = opener * depth + "cp g f" + closer * depth
    assert hooks.wrote(command, "f", cwd="/", home="") != over
    box.commit({"f": "old\n", "g": "new\n"})
    box.tool_bash(command)
    assert [changed_lines(card) for card in box.log()] == [["-old", "+new"]]


@pytest.mark.long
@both_sides
def test_the_number_of_untracked_files(box, over):
    box.commit({"tracked": "old\n", "script": "echo new | tee tracked many/0"})
    for number in range(limits.MAX_UNTRACKED_FILES + over):
        box.write(f"many/{number}", "")
    box.tool_bash("sh script")
    cards = {card["path"].rpartition("/")[2]: card for card in box.log()}
    assert sorted(cards) == ["0", "tracked"]
    assert json.loads(box.run("budget", "--json", status=1).out)["files"] == limits.MAX_UNTRACKED_FILES + over + 1


@pytest.mark.parametrize("spelled", ["by a pattern", "one by one"])
def test_any_number_of_named_files_outside_the_project_comes_back(box, spelled):
    names = [f"../{number:03}.txt" for number in range(limits.MAX_NAMED_FILES + 1)]
    for name in names:
        box.write(name, "old\n")
    box.tool_bash("sed -i s/old/new/ " + ("../*.txt" if spelled == "by a pattern" else " ".join(names)))
    box.run("undo", "--yes")
    assert {box.read(name) for name in names} == {"old\n"}


@both_sides
def test_the_lines_of_a_card(box, over):
    box.tool_write("a", "line\n" * (limits.MAX_CARD_LINES + over))
    shown = box.run("log").out
    assert shown.count("+line") == limits.MAX_CARD_LINES and ("1 more line" in shown) == over
    assert len(changed_lines(box.log()[0])) == limits.MAX_CARD_LINES + over
