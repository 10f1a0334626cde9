"""Whatever a command's text may destroy is held, by every reading of it that is possible."""

import json

import pytest

REMOVE = "rm -r ../data"
OVERWRITE = "echo spoiled > ../data/a.txt"


@pytest.fixture(autouse=True)
def data(box):
    """A folder outside the project, so that only a reading of the command can protect it."""
    box.commit({"src/a.txt": "source\n"})
    box.fill({"../data/a.txt": "a\n", "../data/.hidden": "hidden\n", "../data/deep/b c.log": "b\n"})
    return box.root / "data"


def ask(box, command, tool="Bash"):
    """Send the event, and never run the command."""
    return box.begin(tool, {"command": command}).reply.get("permissionDecisionReason", "")


def assert_comes_back(box, data, command, effect=REMOVE, tool="Bash"):
    """The command is only sent. What runs is a plain one with the same effect."""
    before = box.picture(data)
    box.prompt()
    call = box.tool_script(effect, tool, command=command.replace("DATA", str(data)))
    assert "permissionDecision" not in call.reply
    assert box.picture(data) != before
    box.restore()
    assert box.picture(data) == before


@pytest.mark.parametrize(
    "command",
    [
        "cd build; rm -rf ../data",
        "cd build\nrm -rf ../data",
        'rm -rf "DATA/$NOT_SET"',
        'rm -rf "${TARGET:-../data}"',
        "find ../data -print0 | xargs -0 rm -r",
        "find -L ../data -mindepth 1 -exec /bin/rm -r {} +",
        'find ../data | while read -r f; do rm -r "$f"; done',
        'while IFS= read -r f; do rm -r "$f"; done < <(find ../data)',
        "rm -r $(find ../data -type f)",
        "find ../data | xargs -J % rm -r %",
        "noglob rm -r ../data",
        "rm -r ../dat(a|e)",
        "shopt -s dotglob; rm -r ../data/*",
        "rm -r ../data/*(D)",
        """python3 -c "import shutil; shutil.rmtree('DATA')\"""",
        """python3 - <<'EOF'\nfrom pathlib import Path\ntop = Path("..")\nshutil.rmtree(top / "data")\nEOF""",
        """node -e "require('fs').rmSync('../data', {recursive: true})\"""",
        """python3 -c "import os; os.system('rm -rf ../data')\"""",
        "printf 'rm -rf ../data\\n' > tidy.sh && sh tidy.sh",
        "cat > tidy.sh <<'EOF'\nrm -rf ../data\nEOF\nchmod +x tidy.sh; ./tidy.sh",
        "tar --remove-files -czf all.tgz -C .. data",
        "zip -rm all.zip ../data",
        'cmd /c "rd /s /q ..\\data"',
        'cmd.exe //c rmdir //s //q "..\\data"',
        "powershell -NoProfile -Command \"Remove-Item -Recurse '..\\data'\"",
    ],
)
def test_what_a_shell_command_may_delete_comes_back(box, data, command):
    assert_comes_back(box, data, command, "rm -r ../data/a.txt ../data/.hidden ../data/deep/*")


@pytest.mark.parametrize(
    "command",
    [
        'cmd /c "rd /s /q DATA"',
        "Get-ChildItem ..\\data -Force | Remove-Item -Recurse",
        "gci ..\\data -Recurse |\n  Where-Object { $_.Length -gt 0 } |\n  ForEach-Object { Remove-Item $_.FullName }",
        '$p = "DATA"; Remove-Item $p -Recurse',
        '$top = ".."; Remove-Item (Join-Path $top data) `\n  -Recurse -Force',
        "foreach ($one in 'x', '..\\data') { ri $one -r }",
        "Remove-Item x, ..\\data\\* -Recurse",
        "robocopy src ..\\data /MIR",
        '[IO.Directory]::Delete("DATA", $true)',
    ],
)
def test_what_powershell_may_delete_comes_back(box, data, command):
    assert_comes_back(box, data, command, "rm -r ../data/a.txt ../data/.hidden ../data/deep/*", "PowerShell")


@pytest.mark.parametrize("command", ["cp -r src/. ../data", "echo x >! ../data/a.txt", "cp -R src/* ../data/"])
def test_what_a_command_may_overwrite_comes_back(box, data, command):
    assert_comes_back(box, data, command, OVERWRITE)


@pytest.mark.parametrize(
    "name, text, command",
    [
        ("tidy.sh", '#!/bin/sh\r\ncd "$(dirname "$0")"\r\nrm -rf ../data\r\n', "./tidy.sh"),
        ("tidy.sh", 'rm -rf "$1"', "bash tidy.sh ../data"),
        ("tidy.py", '\ufeffimport shutil\nOLD = "../data"\nshutil.rmtree(OLD)\n', "python3 tidy.py"),
        ("tidy.ps1", "Remove-Item -Recurse ..\\data", "pwsh -File tidy.ps1"),
        ("package.json", json.dumps({"scripts": {"preclean": "rimraf ../data", "clean": "tsc"}}), "npm run clean"),
        ("Makefile", "OUT = ../data\nclean: tidy\ntidy:\n\t-$(RM) -r $(OUT)\n", "make clean"),
    ],
)
def test_a_script_is_read_one_level_down(box, data, name, text, command):
    box.write(name, text)
    assert_comes_back(box, data, command)


def test_a_broad_reading_is_no_evidence_of_who_made_a_change(box):
    box.prompt()
    box.tool_script("rm src/a.txt", after=3, command="cd missing; rm -rf src")
    assert box.log()[0]["uncertain"]


@pytest.mark.parametrize(
    "tool, command, cause",
    [
        ("Bash", 'rm -rf "$HOME/$SANDBOX"', "all of your home folder"),
        ("Bash", "cd missing; rm -rf ../home", "all of your home folder"),
        ("Bash", 'rm -rf "$(./where)"', "only running it would tell"),
        ("Bash", 'cd "$(./where)" && rm -rf src', "only running it would tell"),
        ("PowerShell", "Remove-Item -Recurse $env:USERPROFILE", "all of your home folder"),
        ("PowerShell", 'cmd /c "rd /s /q \\"C:\\my app\\""', "the root of a disk"),
    ],
)
def test_what_cannot_be_held_is_asked_about(box, tool, command, cause):
    box.prompt()
    assert cause in ask(box, command, tool)


@pytest.mark.parametrize(
    "command",
    [
        'rm -rf "$HOME/${SANDBOX:?}"',
        'work=$(mktemp -d); make; rm -rf "$work"',
        'rm -rf "$(pwd)/build"',
        "mkdir build; cd build; rm -rf ../home",
        "for d in src/*/; do rm -rf $d/__pycache__; done",
        "docker rm -f web; docker compose down; docker volume ls",
        "grep -r 'docker volume rm' .",
    ],
)
def test_ordinary_commands_are_not_asked_about(box, command):
    box.prompt()
    assert ask(box, command) == ""


@pytest.mark.parametrize(
    "command",
    [
        "docker volume rm shop_db",
        "sudo docker compose -f dev.yml down -v",
        "podman volume prune -f",
        "npx supabase db reset",
        "docker exec db dropdb shop",
    ],
)
def test_erasing_a_containers_data_is_asked_about_until_it_has_had_a_yes(box, command):
    box.prompt()
    refused = box.begin("Bash", {"command": command})
    refused.batch("Permission to use Bash has been denied.")
    assert "erases data in a container" in refused.reply["permissionDecisionReason"]
    assert box.begin("Bash", {"command": command}).end().reply["permissionDecision"] == "ask"
    assert ask(box, f"make && {command}") == ""
    assert ask(box, "docker volume rm other")
