"""The reading of PowerShell and of zsh, beside what those shells say themselves. Nothing is deleted."""

import os
import random
import re

import pytest
from sandbox import LONG
from tools import program

import agentdoc_hooks as hooks

FILES = ["a.txt", "b.log", ".hidden", "x1", "x2", "x3", "my notes/n.txt", "sub/c.txt", "sub/deep/d.log", "[id]/e.txt"]
REMOVALS = [
    "Remove-Item a.txt, b.log",
    "Remove-Item * -Recurse -Force",
    "ri -r -fo sub",
    "Remove-Item -LiteralPath '[id]' -Recurse",
    'Remove-Item -Path:"my notes" -Recurse',
    "Remove-Item my` notes\\*",
    "Remove-Item sub\\* -Include *.log -Recurse",
    "Remove-Item `\n  x[12]",
    "Get-ChildItem -Recurse -Filter *.log | Remove-Item",
    "Get-ChildItem sub -Recurse -Include *.txt, *.log |\n  Remove-Item",
    "Get-ChildItem -Force -File | Where-Object Length -gt 0 | del",
    "Get-ChildItem *.log -Recurse | Remove-Item",
    "'x1', 'x3' | Remove-Item",
    "Set-Location sub; Remove-Item deep -Recurse",
    "if (Test-Path a.txt) { Remove-Item (Join-Path sub c.txt) }",
    "Remove-Item ('x' + '2') # and not x3",
]
ZSH_WORDS = ["*.(txt|log)", "x{1..3}", "*(D)", "**/*.log", "*(.)", "sub/**/*(.N)", "x<1-2>", "x[^1]"]


@pytest.fixture(autouse=True)
def files(box):
    box.fill(dict.fromkeys(FILES, "text\n"))


def reading(box, command, is_powershell=False):
    return hooks.follow(hooks.BroadShell(str(box.project), str(box.home), {}), command, is_powershell)


def test_all_that_powershell_would_remove_is_read(box):
    script = "".join(f"Set-Location '{box.project}'; {command}\n'----'\n" for command in REMOVALS)
    argv = [program("pwsh"), "-NoProfile", "-File", box.write("../what-if.ps1", "$WhatIfPreference = $true\n" + script)]
    env = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
    answers = box.spawn(argv, env=env).out.split("----")
    assert len(answers) == len(REMOVALS) + 1
    for command, answer in zip(REMOVALS, answers):
        paths = re.findall(r'on target "(.*)"', answer)
        shell = reading(box, command, is_powershell=True)
        assert paths and all(map(shell.writes, paths)), (command, paths)
        assert not shell.writes(str(box.root / "other"))


@pytest.mark.parametrize("word", ZSH_WORDS)
def test_all_that_zsh_expands_a_word_to_is_read(box, word):
    names = box.spawn([program("zsh"), "-fc", f"print -rl -- {word}"]).out.splitlines()
    shell = reading(box, f"rm -r {word}")
    assert names and all(shell.writes(str(box.project / name)) for name in names)


def test_zsh_does_not_split_a_variable(box):
    assert reading(box, "d='my notes'; rm -r $d").writes(str(box.project / "my notes/n.txt"))


@pytest.mark.parametrize("is_powershell", [False, True])
def test_no_jumble_of_commands_makes_the_reader_fail(box, is_powershell):
    chance = random.Random(1)
    others = [
        """cmd /c "if not exist %X% rd /s /q x & del /s *.*"; robocopy a b /MIR; pwsh -e AA== -File""",
        """python3 -c 'shutil.rmtree(os.path.join(a, "b"))'; make -C x; npm run x; tar xf; zip -m; . ./x""",
        """foreach ($a in @(1, $env:X)) { $b += "$($a.Path)"; & $b 2>&1 > $null }; [IO.File]::Delete($_)""",
        """find . ( -name a -o ! -name b ) -exec rm {} + | while read f; do cd ~x; cp -r ${f:-y} $(ls); done < f""",
    ]
    pieces = [piece for text in (*REMOVALS, *ZSH_WORDS, *others) for piece in re.findall(r"[\w-]+ ?|.", text, re.S)]
    for _ in range(100_000 if LONG else 5000):
        starts = chance.choices(range(len(pieces)), k=3)
        command = "".join(piece for start in starts for piece in pieces[start : start + chance.randrange(12)])
        assert all(map(os.path.isabs, reading(box, command, is_powershell).targets)), command
