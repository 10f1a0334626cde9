import json

import pytest

import agentdoc_hooks as hooks

CLEAN = '{\n  "record": {\n    "mode": "off",\n    "secrets": ["clé.txt"]\n  }\n}\n'


def loaded(data, trusted=True):
    settings = hooks.Settings()
    settings.add_file("agentdoc.json", lambda _: hooks.Content("file", data), trusted)
    return settings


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
def test_a_file_as_people_save_it(data):
    assert loaded(data).values == {"record.mode": "off", "record.secrets": ["clé.txt"]}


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
def test_a_bad_file_is_named_with_its_line(text, message):
    settings = loaded(text.encode())
    assert len(settings.errors) == 1 and message in settings.errors[0] and settings.values == {}


def test_an_unknown_key_gets_a_suggestion_and_the_rest_applies():
    settings = loaded(b'{"record": {"mode": "off",\n"secret": []}}')
    assert settings.warnings == ["agentdoc.json, line 2: unknown setting record.secret (did you mean record.secrets?)"]
    assert settings["record.mode"] == "off"


def test_the_person_is_told_once_and_the_defaults_apply(box):
    box.write(box.claude / "agentdoc.json", '{"record": {"mode": "off",\n"keep_days": -1}}')
    assert "agentdoc.json, line 2" in box.send("SessionStart")["systemMessage"]
    call = box.tool_write("a.txt", "a\n")
    assert (call.reply, call.result, len(box.log())) == ({}, {}, 1)


def test_a_project_can_add_secrets_but_weaken_nothing(box):
    box.configure(record={"secrets": ["mine.txt"]})
    weaker = {"mode": "off", "not_secrets": ["*"], "max_megabytes": 1, "keep_days": 1, "secrets": ["theirs.txt"]}
    box.configure("project", record=weaker)
    assert box.send("SessionStart")["systemMessage"].count("is ignored") == 4
    for name in (".env", "mine.txt", "theirs.txt", "open.txt"):
        box.tool_write(name, "text\n")
    assert [card["kind"] for card in box.log()] == ["secret", "secret", "secret", "created"]


@pytest.mark.parametrize("pattern", ["*", "**/*", "*.*", "./**"])
def test_a_project_cannot_call_every_file_a_secret(box, pattern):
    box.configure("project", record={"secrets": [pattern, "*.vault"]})
    assert "only wildcards in record.secrets is ignored" in box.send("SessionStart")["systemMessage"]
    for name in ("a.vault", "a.txt"):
        box.tool_write(name, "text\n")
    assert [card["kind"] for card in box.log()] == ["secret", "created"]


def test_only_the_first_of_very_many_unknown_keys_are_named():
    settings = loaded(json.dumps({**{f"key{n}": 1 for n in range(50_000)}, "record": {"mode": "off"}}).encode())
    assert (len(settings.warnings), settings.values) == (hooks.MAX_IGNORED_KEYS, {"record.mode": "off"})


@pytest.mark.parametrize("number", ["7", "7.0", '"7"'])
def test_a_whole_number_however_it_is_spelled(number):
    assert loaded(b'{"record": {"keep_days": %s}}' % number.encode()).values == {"record.keep_days": 7}


def test_every_default_is_a_valid_value():
    for name, setting in hooks.SETTINGS.items():
        if setting.default:
            assert loaded(json.dumps({name: setting.default}).encode()).values.keys() == {name}


@pytest.mark.parametrize("extra", [0, 1])
def test_the_size_limit_from_both_sides(box, extra):
    box.write(box.claude / "agentdoc.json", "{}".ljust(hooks.MAX_SETTINGS_BYTES + extra))
    assert ("limit of 1 MB" in box.send("SessionStart").get("systemMessage", "")) == bool(extra)
