import json
import os
import random
import re
import shutil

import pytest
from sandbox import MODULE, PYTHON, ROOT

THEIRS = {"matcher": "Bash", "hooks": [{"type": "command", "command": "echo café"}]}
SETTINGS = {"model": "opus", "hooks": {"PreToolUse": [THEIRS], "Stop": []}, "env": {"A": "é"}}


@pytest.fixture
def settings(box):
    return box.write(box.claude / "settings.json", json.dumps(SETTINGS))


def works(box, command, **env):
    """Whether a hook command records an event. Either way it must be silent and exit 0."""
    box.session = f"session-{next(box.numbers)}"
    done = box.spawn(["/bin/sh", "-c", command], json.dumps(box.payload("SessionStart")), env)
    assert (done.returncode, done.out, done.err) == (0, "", "")
    return box.spool.exists() and box.records()[-1]["session_id"] == box.session


def test_install_sh_ends_with_a_sample_edit_and_the_commands_to_try(box):
    done = box.spawn(["sh", ROOT / "install.sh"])
    assert done.returncode == 0 and "sample edit went through" in done.out
    assert not box.spool.exists()
    box.tool_write("a.txt", "hello\n")
    *_, log, trial = (line for line in done.out.splitlines() if line.startswith("  "))
    assert "+hello" in box.shell(log) and done.out.endswith(f"{trial}\n") and trial.endswith(" doctor --trial")


def test_install_sh_without_a_python_says_so(box):
    script = box.write(box.root / "install.sh", (ROOT / "install.sh").read_text().replace(" /usr/bin/python3", ""))
    done = box.spawn(["/bin/sh", script], env={"PATH": str(box.root)})
    assert done.returncode == 3 and "Python 3.9" in done.err


def test_only_our_entries_are_merged_after_a_backup(box, settings):
    original = settings.read_bytes()
    settings.chmod(0o640)
    box.run("install")
    merged = json.loads(settings.read_bytes())
    assert list(merged) == list(SETTINGS) and merged["env"] == SETTINGS["env"]
    assert merged["hooks"]["PreToolUse"][0] == THEIRS
    assert [path.read_bytes() for path in box.claude.glob("settings.json.*")] == [original]
    assert settings.stat().st_mode & 0o777 == 0o640


def test_running_it_again_changes_nothing_and_an_upgrade_replaces_old_entries(box, settings):
    by_hand = {"type": "command", "command": "python3 ~/.claude/hooks/agentdoc_hooks.py pre-tool-use"}
    own = ["python3 agentdoc_hooks.py budget", "ruff check ~/agentdoc_hooks.py", "python3 -m black agentdoc_hooks.py"]
    gates = [{"type": "command", "command": command} for command in own]
    settings.write_text(json.dumps({"hooks": {"PreToolUse": [{"hooks": [by_hand, *gates]}]}}))
    box.write(box.claude / "hooks/agentdoc_hooks.py", "# An earlier release.\n")
    box.run("install")
    first = settings.read_bytes()
    assert "Updated" not in box.run("install").out and settings.read_bytes() == first
    assert json.loads(first)["hooks"]["PreToolUse"][:-1] == [{"hooks": gates}]
    assert (box.claude / "hooks/agentdoc_hooks.py").read_bytes() == MODULE.read_bytes()


@pytest.mark.parametrize(
    "data", [b"{", b'{"a": 1,}', b"// mine\n{}", b"[]", b'{"hooks": 1}', b'{"hooks": {"Stop": 1}}', b'{"a": "\xe9"}']
)
@pytest.mark.parametrize("command", ["install", "uninstall"])
def test_settings_that_cannot_be_parsed_are_refused(box, settings, data, command):
    settings.write_bytes(data)
    assert str(settings) in box.run(command, status=1).err
    assert settings.read_bytes() == data and os.listdir(box.claude) == ["settings.json"]


def test_a_symlink_stays_a_symlink(box):
    real = box.write(box.root / "dotfiles/claude.json", "{}")
    box.claude.mkdir()
    (box.claude / "settings.json").symlink_to(real)
    box.run("install")
    assert (box.claude / "settings.json").is_symlink() and "agentdoc" in real.read_text()
    box.run("uninstall")
    assert (box.claude / "settings.json").is_symlink() and real.read_text() == "{}"


def test_the_config_folder_may_be_anywhere_and_oddly_named(box):
    folder = box.root / "my 'config' \"é\" $(touch x) `y` \\"
    box.run("install", env={"CLAUDE_CONFIG_DIR": str(folder)})
    assert not box.claude.exists() and works(box, box.registered(folder)) and os.listdir(box.project) == []


def test_a_dry_run_writes_nothing(box):
    assert "Would create" in box.run("install", "--dry-run").out and os.listdir(box.home) == []


@pytest.mark.parametrize("seed", range(8))
def test_uninstall_gives_back_the_very_bytes(box, settings, seed):
    rng = random.Random(seed)
    tree = dict(rng.sample([*SETTINGS.items(), ("n", 1.50), ("list", [1, [], {}])], rng.randrange(5)))
    text = json.dumps(tree, indent=rng.choice([None, 4, "\t"]), ensure_ascii=rng.random() < 0.5)
    original = text.replace("\n", rng.choice(["\n", "\r\n"])).encode(rng.choice(["utf-8", "utf-8-sig"]))
    settings.write_bytes(original)
    box.install()
    assert b"\r\n" in settings.read_bytes() or b"\r\n" not in original
    box.run("uninstall")
    assert settings.read_bytes() == original


def test_uninstall_keeps_what_was_added_since(box, settings):
    box.install()
    tree = json.loads(settings.read_bytes())
    tree["hooks"]["PostToolUse"][0]["hooks"] += THEIRS["hooks"]
    settings.write_text(json.dumps({**tree, "model": "sonnet"}))
    box.run("uninstall")
    left = json.loads(settings.read_bytes())
    assert left["model"] == "sonnet" and left["hooks"]["PostToolUse"][0]["hooks"] == THEIRS["hooks"]
    assert "agentdoc" not in settings.read_text()


def test_uninstall_leaves_no_file_of_ours_and_an_open_session_unharmed(box):
    box.install()
    command = box.registered()
    box.run("uninstall")
    assert [path.name for path in box.claude.rglob("*") if "backup" not in path.name] == []
    assert not works(box, command)


@pytest.mark.parametrize("source", ["def broken(", "raise SystemExit(2)", ""])
def test_the_launcher_exits_0_when_the_module_is_broken(box, source):
    box.install()
    (box.claude / "hooks/agentdoc_hooks.py").write_text(source)
    assert not works(box, box.registered())
    assert "FAIL user hooks" in box.run("doctor", status=1).out


def test_the_launcher_survives_the_loss_of_its_interpreter(box):
    box.install()
    script = box.claude / "hooks/agentdoc_hooks.sh"
    assert PYTHON in script.read_text()
    script.write_text(script.read_text().replace(PYTHON, "/removed/python3"))
    assert works(box, box.registered())
    assert works(box, box.registered(), PATH="/nowhere")


def test_the_launcher_caches_bytecode_and_recovers_from_a_damaged_cache(box):
    box.install()
    assert works(box, box.registered())
    (cached,) = box.root.rglob("agentdoc_hooks*.pyc")
    assert box.cache in cached.parents
    cached.write_bytes(cached.read_bytes()[:500])
    assert works(box, box.registered()) and works(box, box.registered())
    assert cached.stat().st_size > 500


def test_the_launcher_runs_none_of_the_projects_code(box):
    box.install("--project")
    for name in ("json.py", ".claude/hooks/json.py", ".claude/hooks/select.py"):
        box.write(name, "open('ran', 'w')")
    assert works(box, box.registered(box.project / ".claude"), PYTHONPATH=str(box.project))
    assert not (box.project / "ran").exists()


def test_a_vendored_copy_works_in_a_teammates_clone(box):
    box.commit()
    box.run("install", "--project")
    for data, _ in box.tree().values():
        assert str(box.root).encode() not in data and PYTHON.encode() not in data
    box.commit()
    clone = box.root / "their clone"
    box.git("clone", "-q", box.project, clone)
    shutil.rmtree(box.project / ".claude")
    assert works(box, box.registered(clone / ".claude"), CLAUDE_PROJECT_DIR=str(clone))
    assert box.git("status", "--porcelain", "--ignored", cwd=clone) == ""
    box.run("uninstall", "--project", clone)
    assert os.listdir(clone) == [".git"]


def test_a_project_install_never_follows_a_symlink_out(box):
    (box.project / ".claude").symlink_to(box.home)
    assert "leads out of the project" in box.run("install", "--project", status=1).err
    assert os.listdir(box.home) == []


def test_the_example_settings_are_the_installers_and_work(box):
    example = json.loads((ROOT / "settings.example.json").read_text())
    box.install()
    installed = json.loads(box.read(box.claude / "settings.json"))
    command = r'"command": ".*?exit 0"'  # The installer writes a launcher, and the example must do without.
    assert re.sub(command, "", json.dumps(example)) == re.sub(command, "", json.dumps(installed))
    box.run("uninstall")
    box.write(box.claude / "hooks/agentdoc_hooks.py", MODULE.read_bytes())
    box.write(box.claude / "settings.json", json.dumps(example))
    assert works(box, box.registered())


def test_doctor(box):
    assert "not registered" in box.run("doctor", status=1).out
    box.install()
    box.send("SessionStart")
    report = json.loads(box.run("doctor", "--json").out)
    details = {check["name"]: check["detail"] for check in report["checks"]}
    assert report["ok"] and details["record"] == "on" and details["last event"].endswith("SessionStart")
    box.configure(recrod={"mode": "on"})
    assert "did you mean record.mode" in box.run("doctor", status=1).out


def test_doctor_does_not_run_a_strangers_command(box):
    box.install("--project")
    box.write(".claude/hooks/agentdoc_hooks.py", f"open({str(box.project / 'ran')!r}, 'w')")
    assert "not tried" in box.run("doctor").out and not (box.project / "ran").exists()


@pytest.mark.parametrize("name", ["settings.json", "settings.local.json"])
def test_doctor_finds_the_clients_off_switch_in_a_project(box, name):
    box.install()
    box.write(f".claude/{name}", '{"disableAllHooks": true}')
    assert f"disableAllHooks is set in {box.project}/.claude/{name}" in box.run("doctor", status=1).out


def test_doctor_finds_a_matcher_that_leaves_a_tool_out(box):
    box.install()
    box.write(
        box.claude / "settings.json",
        box.read(box.claude / "settings.json").replace("^(?!(?:", 'Edit|Write|PowerShell", "was": "', 1),
    )
    assert "leaves out Bash" in box.run("doctor", status=1).out
    box.install()
    box.run("doctor")


@pytest.mark.parametrize("switch", ["disableAllHooks", "allowManagedHooksOnly"])
@pytest.mark.parametrize("name", ["managed-settings.json", "managed-settings.d/10-hooks.json"])
def test_doctor_finds_an_organisations_off_switch(box, switch, name):
    box.install()
    path = box.write(box.root / "managed" / name, json.dumps({switch: True}))
    prelude = f"hooks.SYSTEM = hooks.SYSTEM._replace(managed_settings={str(box.root / 'managed')!r})"
    assert f"{switch} is set in {path}" in box.run("doctor", prelude=prelude, status=1).out


def test_the_launcher_keeps_the_pythons_own_bytecode_prefix(box):
    box.install()
    box.write(box.claude / "hooks/agentdoc_hooks.py", "import sys\ndef main(_): print(sys.pycache_prefix, flush=True)")
    argv = [PYTHON, "-X", f"pycache_prefix={box.root}/own", box.claude / "hooks/agentdoc_hooks.sh", "log"]
    assert box.spawn(argv).out == f"{box.root}/own\n"
