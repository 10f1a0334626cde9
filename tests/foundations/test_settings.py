import json
import os
import re
import time

import limits
import pytest
from sandbox import ROOT

CLEAN = '{\n  "notice": {\n    "mode": "off"\n  },\n  "record": {\n    "secrets": ["clé.txt"]\n  }\n}\n'


def examined(box, content):
    """Save the user's settings. Return the faults that `doctor` finds in them, and its other details by name."""
    box.write(box.claude / "agentdoc.json", content)
    checks = json.loads(box.run("doctor", "--json", status=None).out)["checks"]
    faults = [check["detail"] for check in checks if check["name"] == "settings"]
    return faults, {check["name"]: check["detail"] for check in checks}


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("  ", "\t").strip().encode(),
        CLEAN.replace("record", "Record").replace("off", "OFF").encode(),
    ],
)
def test_a_file_as_people_save_it(box, data):
    faults, details = examined(box, data)
    assert (faults, details["notice"]) == ([], "off")
    box.tool_write("clé.txt", "text\n")
    assert [card["kind"] for card in box.log()] == ["secret"]


@pytest.mark.parametrize(
    "text, message",
    [
        ('{\n"record": {"mode": "off"},\n}', "JSON allows no comma after the last item"),
        ('{\n// mine\n"record": {}}', "line 2: JSON allows no comments"),
        ('{"record":\n{\n"mode": "of"}}', "line 3: record.mode must be one of on, off, not 'of'"),
        ('{\n"record": 3}', "line 2: record must be a group"),
        ('{"record": {"keep_days": true}}', "must be a whole number"),
        ('{"record": {"keep_days": NaN}}', "NaN is not a JSON value"),
        ("[]", "must hold one JSON object"),
        ("[" * 100_000, "too deeply nested"),
    ],
    ids=lambda text: text[:30],
)
def test_a_bad_file_is_named_with_its_line(box, text, message):
    (fault,), details = examined(box, text)
    assert message in fault
    assert details["record"] == "on"


def test_an_unknown_key_gets_a_suggestion_and_the_rest_applies(box):
    (fault,), details = examined(box, '{"record": {"mode": "off",\n"secret": []}}')
    assert fault.endswith("agentdoc.json, line 2: unknown setting record.secret (did you mean record.secrets?)")
    assert details["record"] == "off"


@pytest.mark.parametrize("fault", ['"budget": {"base": ""}', '"notice": 3', '"patch": {"mode": ["x"]}'])
def test_a_faulty_value_is_told_once_and_set_aside_by_itself(box, fault):
    box.write(box.claude / "agentdoc.json", f'{{"record": {{"secrets": ["a.txt"]}},\n{fault}}}')
    assert "agentdoc.json, line 2" in box.send("SessionStart")["systemMessage"]
    call = box.tool_write("a.txt", "swordfish\n")
    assert (call.reply, call.result, len(box.log())) == ({}, {}, 1)
    assert b"swordfish" not in box.stored()


@pytest.mark.parametrize("secrets", ["a.txt", ["a.txt", 7]], ids=str)
def test_a_slip_in_the_list_of_secrets_keeps_the_rest(box, secrets):
    box.configure(record={"secrets": secrets})
    box.tool_write("a.txt", "swordfish\n")
    assert b"swordfish" not in box.stored()


@pytest.mark.parametrize("where", ["user", "project"])
def test_a_file_that_breaks_keeps_its_last_good_secrets(box, where):
    path = box.claude / "agentdoc.json" if where == "user" else ".claude/agentdoc.json"
    box.write(path, '{"record": {"secrets": ["a.txt"]}}')
    box.send("SessionStart")
    box.write(path, '{"record": {"secrets": ["a.txt"],}}')
    box.tool_write("a.txt", "swordfish\n")
    assert b"swordfish" not in box.stored()
    box.write(path, "{}")
    box.session = "later"
    box.tool_write("a.txt", "public\n")
    assert box.log()[-1]["kind"] == "modified"


def test_the_person_is_told_when_a_projects_pattern_withholds_a_change(box):
    box.configure("project", record={"secrets": ["deploy/*"]})
    assert "changes to deploy/a cannot be undone" in box.tool_write("deploy/a", "x\n").result["systemMessage"]
    assert box.tool_write("deploy/b", "x\n").result == {}


def test_a_project_can_add_secrets_but_weaken_nothing(box):
    box.configure(record={"secrets": ["mine.txt"]})
    weaker = {"mode": "off", "not_secrets": ["*"], "max_megabytes": 1, "keep_days": 1, "secrets": ["theirs.txt"]}
    box.configure("project", record=weaker)
    assert box.send("SessionStart")["systemMessage"].count("is ignored") == 4
    for name in (".env", "mine.txt", "theirs.txt", "open.txt"):
        box.tool_write(name, "text\n")
    assert [card["kind"] for card in box.log()] == ["secret", "secret", "secret", "created"]


@pytest.mark.parametrize("pattern", ["*", "**/*", "*.*", "./**", "*[a-z]*", "?*", "*.py", "src/"])
def test_a_project_cannot_call_every_file_a_secret(box, pattern):
    box.configure("project", record={"secrets": [pattern, "*.vault"]})
    assert "in record.secrets is ignored" in box.send("SessionStart")["systemMessage"]
    for name in ("a.vault", "a.txt"):
        box.tool_write(name, "text\n")
    assert [card["kind"] for card in box.log()] == ["secret", "created"]


def test_only_the_first_of_very_many_unknown_keys_are_named(box):
    unknown = {f"key{number}": 1 for number in range(50_000)}
    faults, details = examined(box, json.dumps({**unknown, "record": {"mode": "off"}}))
    assert (len(faults), details["record"]) == (limits.MAX_IGNORED_KEYS, "off")


@pytest.mark.parametrize("number", ["7", "7.0", '"7"'])
def test_a_whole_number_however_it_is_spelled(box, number):
    box.write(box.claude / "agentdoc.json", b'{"record": {"keep_days": %s}}' % number.encode())
    for name, days in (("old", 7.1), ("young", 6.9)):
        box.write(box.cache / name / "copy", "x")
        os.utime(box.cache / name, (0, time.time() - days * 86400))
    assert box.send("SessionStart") == {}
    assert [path.name for path in box.cache.glob("[!.]*")] == ["young"]


def test_every_documented_default_is_a_valid_value(box):
    page = (ROOT / "docs/settings.md").read_text(encoding="utf-8")
    defaults = {}
    for names, values in re.findall(r"(?m)^\| (`\w+\.[^|]*)\|([^|]*)\|", page):
        defaults.update(zip(re.findall("`(.*?)`", names), re.findall("`(.*?)`", values)))
    given = {name: [] if value == "[]" else value for name, value in defaults.items()}
    faults, _ = examined(box, json.dumps(given))
    assert len(given) > 20
    assert faults == []


@pytest.mark.parametrize("extra", [0, 1])
def test_the_size_limit_from_both_sides(box, extra):
    box.write(box.claude / "agentdoc.json", "{}".ljust(limits.MAX_SETTINGS_BYTES + extra))
    assert ("limit of 1 MB" in box.send("SessionStart").get("systemMessage", "")) == bool(extra)
