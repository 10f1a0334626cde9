"""A working day in the real client, with every part on. DAY_STEPS makes it longer."""

import os
import random
import shutil

import pytest
from client import Client, bash, edit, read, subagent, write
from sandbox import ROOT

pytestmark = pytest.mark.long

STEPS = int(os.environ.get("DAY_STEPS", "30"))
NAMES = ["a.py", "b.py", "src/c d.py", "src/é.py"]
TEXT = "".join(f"def f{number}():\n\treturn {number}\n\n" for number in range(400))


class Day:
    """Makes up steps, and checks that only a near miss among them gets a word from the hooks."""

    def __init__(self, box, client):
        self.box, self.client, self.rng, self.count = box, client, random.Random(8), 0

    def steps(self):
        self.count += 1
        n, name = self.count, self.rng.choice(NAMES)
        path = self.box.project / name
        kinds = [
            [read(path), edit(path, f"\treturn {n}\n", f"\treturn -{n}\n")],
            [read(path), edit(path, f"def f{n}():\n    return {n}\n", f"def f{n}():\n    x = {n}\n    return x\n")],
            [bash(f"sed -i 's/f{n}(/g{n}(/' '{name}'")],
            [bash(f"sh tidy.sh {n}")],
            [bash(f"grep -c def '{name}'; git status --short")],
            [write(self.box.project / f"new{n}.txt", f"{n}\n"), bash(f"mv new{n}.txt scratch.txt")],
            [subagent(), read(path), edit(path, f"f{n}()", f"h{n}()"), bash("rm -f scratch.txt"), "finished"],
        ]
        return kinds[n % len(kinds)]

    def turn(self, count, *more, flags=("--continue",)):
        steps = []
        while len(steps) < count:
            steps += self.steps()
        model = self.client.play(*steps, *more, prompt="go on", flags=[*flags, "--permission-mode", "acceptEdits"])
        for number, step in enumerate(steps, 1):
            is_near_miss = isinstance(step, dict) and "    " in step["input"].get("old_string", "")
            assert model.after(number).count("agentdoc") == is_near_miss, step
            assert "tool_use_error" not in model.after(number), step
        return model


@pytest.mark.parametrize("vendored", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_day_can_be_replayed_and_undone_byte_for_byte(box, client_binary, vendored):
    client = Client(box, client_binary)
    for flags in [[], ["--project"]][: 1 + vendored]:
        assert box.spawn(["sh", ROOT / "install.sh", *flags]).returncode == 0
    client.trust_project()
    box.configure(budget={"defaults": {"files": 8, "loc": 5000}, "remark_from_loc": 1})
    box.run("doc", "new", "docs/chat.md")
    box.commit({**dict.fromkeys(NAMES, TEXT), "tidy.sh": 'echo "# $1" >> b.py'})
    box.git("checkout", "-qb", "work")
    chat = box.write("docs/chat.md", box.read("docs/chat.md") + "What is left?\n")
    first, replica = box.tree(), shutil.copytree(box.project, box.root / "replica")

    day = Day(box, client)
    answer = edit(chat, "left?\n", "left?\n## Assistant\nLittle.\n## User\n")
    assert day.turn(STEPS // 3, read(chat), answer, flags=()).after(0).count("the user changed docs/chat.md") == 1
    assert "agentdoc" not in day.turn(STEPS // 3).after(0)
    client.play(prompt="/compact", flags=["--continue"])
    model = day.turn(STEPS // 3, bash("for n in 1 2 3 4 5; do echo $n > extra$n; done"))
    assert "agentdoc" not in model.after(0) and model.everything().count("diff budget is yellow") == 1

    cards = box.log("--all")
    assert not any(card["uncertain"] or card["notes"] for card in cards)
    for card in cards:
        box.git("apply", "--whitespace=nowarn", stdin=card["diff"], cwd=replica)
    assert box.spawn(["diff", "-r", "-x", ".git", box.project, replica]).out == ""
    for _ in cards:  # The halves of a rename go together, so the last few find nothing.
        box.run("undo", "--yes", status=None)
    assert box.tree() == first and "nothing to undo" in box.run("undo", "--yes", status=1).err
