"""Bash changes, the notice and undo, in the real client."""

import json
import subprocess

from client import bash, edit, subagent, write
from sandbox import changed_lines

TEXT = "one\ntwo\nthree\n"
SHORT, FULL = "so your copy of it is stale", "Here are the relevant changes"
OWN_EDITS = [
    "sed -i s/one/1/ {f}",
    "sed -e s/one/1/ -i ./{f}",
    "sed --in-place s/one/1/ ~/../project/{f}",
    'sed -i s/one/1/ "$HOME/../project/{f}"',
    "(cd .. && sed -i s/one/1/ project/{f})",
    "echo four >> {f}",
    "cat > {f} <<'EOF'\nnew\nEOF",
    "echo four | tee -a {f}",
    "perl -pi -e s/one/1/ {f}",
    "python3 - <<'EOF'\nfrom pathlib import Path\np = Path('{f}')\np.write_text(p.read_text().upper())\nEOF",
    "python3 -c \"open('{f}', 'a').write('four')\"",
    "sort {f} > sorted && mv sorted {f}",
    "cp other {f}",
    "truncate -s 4 {f}",
    "for f in {f}; do echo four >> $f; done",
    "F={f}; echo four >> $F",
    "sed -i s/one/1/ {f}*",
    "env A=1 bash -c 'echo four >> {f}'",
    "sed -i s/one/1/ {f}; exit 1",
    "patch {f} <<'EOF'\n1c1\n< one\n---\n> 1\nEOF",
]


def test_the_notice_about_each_own_named_edit_is_one_line(box, client):
    box.commit({"other": "other\n"})
    names = [f"f{number:02}.txt" for number in range(len(OWN_EDITS))]
    commands = [bash(command.format(f=name)) for name, command in zip(names, OWN_EDITS)]
    model = client.play(
        [write(box.project / name, TEXT) for name in names],
        *commands,
        edit(box.project / names[0], "two", "2"),
        flags=["--permission-mode", "acceptEdits"],
    )
    told = [model.after(number + 2) for number in range(len(names))]
    assert [command for command, text in zip(OWN_EDITS, told) if SHORT not in text or FULL in text] == []
    assert box.read(names[0]) == "1\n2\nthree\n"
    counts = json.loads(box.run("stats", "--json").out)
    assert counts["notices_shortened"] == counts["bash_changes"] == len(names) and counts["characters_saved"] > 2000


def outside_editor(box, name):
    """A second process, which appends to a file when a command asks for it through a pipe, and then answers."""
    script = (
        f"mkfifo {name}.ask {name}.done; echo; read _ < {name}.ask; echo OUTSIDE >> project/{name}; echo > {name}.done"
    )
    editor = subprocess.Popen(["timeout", "100", "sh", "-c", script], cwd=box.root, env=box.env, stdout=subprocess.PIPE)
    editor.stdout.readline()
    return editor


def test_no_outside_change_is_hidden(box, client):
    box.has_real_clock = True
    box.commit({"script": "echo OUTSIDE >> f"})
    wait = "echo > ../{f}.ask; cat ../{f}.done"
    sed = "sed -i s/one/1/ {f}"
    scenes = {
        "just-before": [wait, sed],
        "just-after": [sed, wait],
        "between-two": [sed, wait, "sed -i s/two/2/ {f}"],
        "while-copying": ["cp {f} {f}.copy; " + wait],
        "while-reading": ["grep one {f} | tee {f}.found; " + wait],
        "while-testing": [f"{sed} && sleep 2.2 && {wait}"],
        "another-name": ["echo x > x{f}; " + wait],
    }
    editors = [outside_editor(box, name) for name in scenes]
    steps = [[bash(command.format(f=name)) for command in commands] for name, commands in scenes.items()]

    def before_the_request():
        box.spawn(["sh", "-c", "echo OUTSIDE >> between-requests"])
        return bash(sed.format(f="between-requests"))

    names = [*scenes, "between-requests", "f"]
    everything = [write(box.project / name, TEXT) for name in names]
    model = client.play(everything, *steps, before_the_request, bash("sh script"), flags=["--add-dir", str(box.root)])
    for number, name in enumerate(names, 2):
        assert FULL in model.after(number) and "OUTSIDE" in model.after(number), name
    assert [editor.wait() for editor in editors] == [0] * len(scenes)


def test_a_subagents_notice_is_shortened_too(box, client):
    model = client.play(subagent(), write(box.project / "a", TEXT), bash("echo four >> a"), "finished")
    assert SHORT in model.after(3)


def test_bash_changes_are_cards_and_the_turn_can_be_undone(box, client):
    box.commit({"clean": TEXT, "dirty": TEXT, "gone": TEXT, "tidy": "sed -i s/one/1/ clean dirty; rm gone; exit 1"})
    box.write("dirty", TEXT + "mine\n")
    before = box.tree()
    client.play(bash("sh tidy"), subagent(), bash("echo new > made"), "finished", bash("ls; cat clean"))
    assert [(card["command"], card["agent"], card["kind"], changed_lines(card)[:2]) for card in box.log()] == [
        ("sh tidy", None, "modified", ["-one", "+1"]),
        ("sh tidy", None, "modified", ["-one", "+1"]),
        ("sh tidy", None, "deleted", ["-one", "-two"]),
        ("echo new > made", "general-purpose", "created", ["+new"]),
    ]
    box.run("undo", "--turn", "--yes")
    assert box.tree() == before


def test_a_background_commands_late_write_is_an_uncertain_card(box, client):
    box.commit()
    late = "sleep 0.5; until [ -e ../go ]; do sleep 0.05; done; sh ../late.sh"
    box.write("../late.sh", "echo late > a")

    def once_its_call_has_ended():
        box.write(box.root / "go", "")
        return bash("sleep 2")

    client.play(bash(late, run_in_background=True), once_its_call_has_ended, bash("echo now > b"))
    assert [(card["tool"], card["uncertain"]) for card in box.log()] == [("you", True), ("Bash", False)]


def test_an_interrupted_commands_change_is_recorded(box, client):
    box.commit({"script": "echo half > a; sleep 60"})
    client.interrupt(bash("sh script"), once=(box.project / "a").exists)
    client.play(flags=["--continue"])
    assert [(card["command"], changed_lines(card)) for card in box.log("--all")] == [("sh script", ["+half"])]


def test_two_agents_commands_that_overlap_record_each_change_once_as_uncertain(box, client):
    box.commit({"meet": 'echo "$1" > "$1"; for _ in $(seq 300); do [ -f "$2" ] && break; sleep 0.1; done'})
    client.play([subagent(), subagent()], bash("sh meet a b"), bash("sh meet b a"), "finished", "finished")
    assert sorted((changed_lines(card), card["uncertain"]) for card in box.log()) == [(["+a"], True), (["+b"], True)]
