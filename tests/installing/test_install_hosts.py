"""Installing for Codex, Gemini CLI and Copilot CLI."""

import json

import pytest

FILES = {"codex": ".codex/hooks.json", "gemini": ".gemini/settings.json", "copilot": ".copilot/hooks/agentdoc.json"}
each_host = pytest.mark.parametrize("host", FILES)
THEIRS = {"theme": "é", "hooks": {"SessionStart": [{"hooks": [{"type": "command", "command": "echo mine"}]}]}}


@each_host
def test_install_keeps_what_is_there_and_uninstall_puts_back_its_bytes(box, host):
    saved = b"\xef\xbb\xbf" + json.dumps(THEIRS, indent="\t", ensure_ascii=False).replace("\n", "\r\n").encode()
    path = box.write(box.home / FILES[host], saved)
    box.run("install", "--host", host)
    tree = json.loads(path.read_bytes())
    assert tree["theme"] == "é" and tree["hooks"]["SessionStart"][0] == THEIRS["hooks"]["SessionStart"][0]
    assert b"\r\n\t" in path.read_bytes() and not box.claude.exists()
    assert f"ok   user {host}" in box.run("doctor").out
    box.run("uninstall", "--host", host)
    assert path.read_bytes() == saved and not list(box.home.rglob("agentdoc_hooks.*"))
    assert f"install --host {host}" in box.run("doctor", "--host", host, status=1).out


@each_host
def test_a_vendored_copy_names_no_machine_does_not_count_and_goes_without_a_trace(box, host):
    box.commit({"a": "one\n"})
    before = box.picture()
    assert "trust" in box.run("install", "--host", host, "--project").out
    assert not any(str(box.root).encode() in data for data, _ in box.tree().values())
    assert f"ok   project {host}" in box.run("doctor").out
    assert json.loads(box.run("budget", "--json").out)["files"] == 0
    box.run("uninstall", "--host", host, "--project")
    assert box.picture() == before


def test_an_upgrade_leaves_codexs_entries_and_its_trust_alone(box):
    assert "trust" in box.run("install", "--host", "codex").out
    path = box.home / FILES["codex"]
    path.write_text(path.read_text().replace('"timeout": 10', '"timeout": 20'))
    entries = path.read_bytes()
    for name in ("agentdoc_hooks.py", "agentdoc_hooks.sh"):
        box.write(path.parent / "hooks" / name, "# an earlier release\n")
    out = box.run("install", "--host", "codex").out
    assert path.read_bytes() == entries and out.count("Updated") == 2 and "trust" not in out
    assert not (path.parent / "config.toml").exists()


@each_host
def test_the_entry_exits_0_in_silence_when_the_files_have_gone(box, host):
    box.env["HOME"] = str(box.root / "it's a home")
    box.run("install", "--host", host)
    path = box.root / "it's a home" / FILES[host]
    command = json.loads(path.read_text())["hooks"]["SessionStart"][0]["hooks"][0]["command"]
    for name in ("agentdoc_hooks.py", "agentdoc_hooks.sh"):
        next(box.root.rglob(name)).unlink()
        done = box.spawn(["bash", "-c", command], "{}")
        assert (done.returncode, done.out, done.err) == (0, "", "")
    assert "FAIL user" in box.run("doctor", status=1).out


def test_settings_with_comments_are_refused_and_left(box):
    path = box.write(box.home / FILES["gemini"], '{\n  // mine\n  "theme": "x"\n}\n')
    assert "line 2: JSON allows no comments" in box.run("install", "--host", "gemini", status=1).err
    assert [found for found in box.home.rglob("*") if found.is_file()] == [path]


def test_a_plain_install_is_for_claude_code_and_mentions_the_others(box):
    (box.home / ".gemini").mkdir()
    out = box.run("install").out
    assert "install --host gemini" in out and "--host codex" not in out and not any((box.home / ".gemini").iterdir())
