"""Random days of work by two sessions and a person, taken back in every way and compared with an oracle.

AGENTDOC_MODEL_SEEDS=100:400 chooses other seeds. A failure prints the day's story.
"""

import contextlib
import itertools
import json
import os
import random
import time
from shlex import quote

import pytest
from model import Change, Expectation, differences, kind_of, lines_in, parts_of, read_tree
from sandbox import LONG
from steady import SteadySandbox
from worker import NO_INOTIFY, served_by_worker

SEEDS = range(*map(int, os.environ.get("AGENTDOC_MODEL_SEEDS", "0:24" if LONG else "0:2").split(":")))
MOVES = 24
ZONES = {"first": 0, "person": 2, "second": 4}  # Which part of a shared text each author edits.
FOLDER_NAMES = ("src", "lib", "docs")
NAMES = ("a.txt", "b.py", "c d.md", "é", *FOLDER_NAMES)
IGNORED = ("run.log", "build/out.txt", "build/data.bin")
GIT = "git -c user.name=test -c user.email=test@example.com"
GIT_COMMANDS = (
    "git reset -q --hard",
    "git reset -q --hard HEAD~1",
    "git checkout -q .",
    "git clean -qfd",
    "git clean -qfdx",
    f"{GIT} stash -q -u",
    f"{GIT} stash -q && {GIT} stash pop -q",
    f"git add -A && {GIT} commit -qm more",
    "git checkout -q -f main",
    "git checkout -q -f side",
)
CLOCK_TICK = 0.03  # A person is never so quick that a file's time cannot tell their save from a call's write.


class Day:
    """A project in which things happen at random, with the truth about who changed what."""

    def __init__(self, box, seed):
        self.box = box
        self.random = random.Random(seed)
        self.in_git = seed % 2 == 0
        self.has_person = seed % 3 > 0
        self.sessions = ["first", "second"] if seed % 3 == 2 else ["first"]
        self.numbers = itertools.count(1)
        self.turns = {}  # The session of each turn that has not been taken back, oldest first.
        self.open_turns = {}  # By session.
        self.at_prompt = {}  # For each turn, the tree and the number of changes before it.
        self.changes = []
        self.undone = set()
        self.lay_out()
        self.tree = read_tree(box.project)

    def lay_out(self):
        box = self.box
        for name in ("a.txt", "b.py", "src/a.txt", "src/é", "src/lib/b.py", "docs/c d.md", *IGNORED[:2]):
            box.write(name, self.new_text("person"))
        box.write("logo.bin", self.new_binary())
        box.write(IGNORED[2], self.new_binary())
        (box.project / "link").symlink_to("a.txt")
        (box.project / "lib").mkdir()
        if self.in_git:
            box.commit({".gitignore": "/*.log\n/build/\n"})
            box.git("config", "core.trustctime", "false")  # Else the clock decides if git rewrites a file after chmod.
            box.git("branch", "side")
            box.commit({"b.py": self.new_text("person"), "docs/a.txt": self.new_text("person")})
        box.write("a.txt", self.edited("a.txt", "person"))
        box.write("notes", self.new_text("person"))

    def is_ignored(self, path):
        return self.in_git and path in IGNORED

    def observe(self, author, story):
        """Put down to an author all that has changed since the last look."""
        tree = read_tree(self.box.project)
        found = differences(self.tree, tree)
        print(f"{author}: {story}  ->  {list(found)}")
        self.changes += [Change(author, path, *sides) for path, sides in found.items()]
        self.tree = tree

    # Contents and paths

    def new_line(self, author):
        return f"{author} {next(self.numbers)}\n"

    def new_text(self, author):
        dividers = ["".join(self.new_line("=") for _ in range(3)) for _ in range(2)]
        return self.new_line(author) + dividers[0] + self.new_line(author) + dividers[1] + self.new_line(author)

    def new_binary(self):
        return b"\0\xff\r\n%d" % next(self.numbers)

    def edited(self, path, author):
        """Return a text with a line added to, or replaced in, the author's zone."""
        parts = parts_of((self.box.project / path).read_bytes())
        lines = parts[ZONES[author]].splitlines(keepends=True)
        at = self.random.randrange(len(lines) + 1)
        lines[at : at + self.random.randrange(2)] = [self.new_line(author).encode()]
        parts[ZONES[author]] = b"".join(lines)
        return b"".join(parts).decode()

    def paths(self, *kinds):
        """Return the paths of some kinds, apart from the ignored ones and the rules for them."""
        fixed = (".gitignore", "build", *IGNORED)
        return [path for path, node in self.tree.items() if node.kind in kinds and path not in fixed]

    def texts(self):
        return [path for path in self.paths("file") if len(parts_of(self.tree[path].data)) == 5]

    def pick(self, paths):
        return self.random.choice(paths or [self.free_path()])

    def free_path(self):
        """Return a path at which nothing is. Names are few, so it is often one that was in use earlier."""
        folder = self.random.choice(["", "", *(path + "/" for path in self.paths("folder"))])
        names = [name for name in NAMES if folder + name not in self.tree]
        return folder + self.random.choice(names or [f"new-{next(self.numbers)}"])

    # The agents

    def shell_command(self):
        session = self.box.session
        anything = quote(self.pick(self.paths("file", "link", "folder")))
        file = quote(self.pick(self.paths("file")))
        folder = quote(self.pick(self.paths("folder")))
        free = quote(self.free_path())
        text = f"printf %s {quote(self.new_text(session))}"
        commands = [
            self.line_command(self.pick(self.texts())),
            self.line_command(self.pick(self.texts())),
            " ; ".join(map(self.line_command, self.texts())) or "true",
            f"{text} > {free}",
            f"{text} > {file}",
            f"printf '\\0{next(self.numbers)}' > {file}",
            f": > {free}",
            f"mkdir -p {free}/deep/er && {text} > {free}/deep/a.txt",
            f"rm -rf {anything}",
            f"mv {anything} {free}",
            f"mv {file} {quote(self.pick(self.paths('file')))}",
            f"cp -p {file} {free}",
            f"chmod {self.random.choice(['600', '644', '755'])} {file}",
            f"chmod {self.random.choice(['700', '755'])} {folder}",
            f"rm -rf {anything} && {text} > {anything}",
            f"rm -rf {anything} && mkdir {anything} && {text} > {anything}/a.txt",
            f"rm -rf {anything} && ln -s {quote(self.random.choice(NAMES))} {anything}",
            f"cat {file}",
        ]
        return self.random.choice(commands)

    def line_command(self, path):
        line = self.new_line(self.box.session).strip()
        return f"sed -i '1i {line}' {quote(path)}" if self.box.session == "first" else f"echo {line} >> {quote(path)}"

    def build_command(self):
        """Return a command that changes an ignored file."""
        path = self.random.choice(IGNORED)
        line = self.new_line(self.box.session).strip()
        write = f"printf '\\0{line}' > {path}" if path.endswith(".bin") else f"echo {line} >> {path}"
        return self.random.choice([f"mkdir -p build && {write}", f"mkdir -p build && {write}", f"rm -f {path}"])

    def hidden(self, command):
        """Return a tool and an input that run a command, and name none of its files."""
        script = self.box.root / f"script-{next(self.numbers)}.sh"
        script.write_text(command, encoding="utf-8")
        return self.random.choice([("Bash", {"command": f"sh {script}"}), ("mcp__tasks__run", {"task": "it"})])

    def choose_call(self):
        """Return a tool, its input, and the command that does its work."""
        chance = self.random.random()
        if chance < 0.15:
            command = self.build_command()
            return *self.hidden(command), command
        uses_git = self.in_git and chance < 0.4
        command = self.random.choice(GIT_COMMANDS) if uses_git else self.shell_command()
        if self.random.random() < 0.3:
            return *self.hidden(command), command
        return "Bash", {"command": command}, command

    def execute(self, call, command):
        status = self.box.spawn(["bash", "-c", command]).returncode
        how = call.tool if command in call.fields["tool_input"].values() else f"{call.tool}, naming nothing,"
        self.observe(self.box.turn, f"{how} {command!r}")
        return status

    @contextlib.contextmanager
    def running(self, tool, arguments, command, **agent):
        """Keep a call open during the block. It does its work either before or after that."""
        session = self.box.session
        call = self.box.begin(tool, arguments, **agent)
        is_early = self.random.random() < 0.5
        status = self.execute(call, command) if is_early else None
        yield
        self.enter(session)
        status = status if is_early else self.execute(call, command)
        ended = call.fail(f"Exit code {status}") if status else call.end({"stdout": "", "interrupted": False})
        ended.batch()

    def command_step(self, **agent):
        with self.running(*self.choose_call(), **agent):
            pass

    def file_tool_step(self, **agent):
        box = self.box
        if self.texts() and self.random.random() < 0.6:
            path = self.pick(self.texts())
            call = box.tool_edit(path, box.read(path), self.edited(path, box.session), **agent)
        else:
            path = self.pick([self.pick(self.texts()), self.free_path(), self.free_path() + "/deep/b.py"])
            call = box.tool_write(path, self.new_text(box.session), **agent)
        call.batch()
        self.observe(box.turn, f"{call.tool} {path}")

    def subagents_step(self):
        """One subagent takes a whole step while another's call is open."""
        step = self.random.choice([self.command_step, self.file_tool_step])
        print("at the same time:")
        with self.running(*self.choose_call(), agent_id="one", agent_type="general-purpose"):
            step(agent_id="two", agent_type="general-purpose")

    def overlapping_step(self):
        """Both sessions run a command at the same time, each on a file that it names."""
        if len(self.sessions) < 2 or len(self.texts()) < 2:
            return
        paths = self.random.sample(self.texts(), 2)
        sessions = self.random.sample(self.sessions, 2)
        for session in sessions:
            self.enter(session)
        print("at the same time:")
        with contextlib.ExitStack() as calls:
            for session, path in zip(sessions, paths):
                self.enter(session)
                command = self.line_command(path)
                calls.enter_context(self.running("Bash", {"command": command}, command))

    def interrupted_step(self):
        """After Esc no event ends the call or the turn, and the next prompt follows."""
        tool, arguments, command = self.choose_call()
        call = self.box.begin(tool, arguments)
        time.sleep(CLOCK_TICK)
        self.execute(call, command)
        print("interrupted")
        del self.open_turns[self.box.session]
        self.enter(self.box.session)

    def enter(self, session):
        """Make the coming events those of a session, and give it a prompt if it is idle."""
        box = self.box
        box.session = session
        if session not in self.open_turns:
            box.prompt(f"task {next(self.numbers)}")
            print(f"{box.turn}: prompt in {session}")
            self.open_turns[session] = box.turn
            self.turns[box.turn] = session
            self.at_prompt[box.turn] = self.tree, len(self.changes)
        box.turn = self.open_turns[session]

    def stop(self, session):
        self.enter(session)
        self.box.send("Stop")
        del self.open_turns[session]

    # The person

    def persons_move(self):
        time.sleep(CLOCK_TICK)
        box = self.box
        move = self.random.choice(["edit"] * 5 + ["create", "create", "delete", "rename", "chmod"])
        path = self.pick(self.texts())
        if move == "create" or path not in self.tree:
            box.write(self.free_path(), self.new_text("person"))
        elif move == "edit":
            box.write(path, self.edited(path, "person"))
        elif move == "delete":
            (box.project / path).unlink()
        elif move == "rename":
            (box.project / path).rename(box.project / self.free_path())
        else:
            (box.project / path).chmod(0o640)
        time.sleep(CLOCK_TICK)
        self.observe("person", move)

    def work(self, moves):
        steps = [self.command_step] * 6 + [self.file_tool_step] * 4
        steps += [self.subagents_step, self.subagents_step, self.overlapping_step, self.interrupted_step]
        for _ in range(moves):
            if self.has_person and self.random.random() < 0.3:
                self.persons_move()
                continue
            session = self.random.choice(self.sessions)
            self.enter(session)
            self.random.choice(steps)()
            if self.random.random() < 0.3:
                self.stop(session)
        for session in list(self.open_turns):
            self.stop(session)

    # Going back

    def standing(self, turns):
        """Return the changes of some turns that have not been taken back, by their numbers."""
        numbered = enumerate(self.changes)
        return {number: change for number, change in numbered if change.author in turns and number not in self.undone}

    def since(self, turn):
        """Return a turn, and its session's later ones."""
        own = [other for other, session in self.turns.items() if session == self.turns[turn]]
        return own[own.index(turn) :]

    def expect(self, turns):
        return Expectation(self.tree, list(self.standing(turns).values()), self.is_ignored)

    def persons_lines(self, turns):
        """Return the person's lines that are here now, and that would be here had some turns never been."""
        tree, count = self.at_prompt[turns[0]]
        lines = lines_in(tree.values())
        for change in self.changes[count:]:
            if change.author not in turns:
                old = lines_in([change.before])
                new = lines_in([change.after])
                lines -= old - new
                lines |= new - old if change.author == "person" else set()
        return {line for line in lines & lines_in(self.tree.values()) if line.startswith(b"person")}

    def command(self, *arguments):
        """Run `restore` or `undo`, and return its JSON, with the paths that it left as a set of relative ones."""
        repository = self.box.project / ".git"
        before = read_tree(repository) if self.in_git else {}
        done = self.box.run(*arguments, "--yes", "--json", "--include-uncertain", "--files-only", status=None)
        print(*arguments, " -> ", done.out.replace(f"{self.box.project}/", "").strip())
        outcome = json.loads(done.out)
        outcome["left"] = {os.path.relpath(one["path"], self.box.project) for one in outcome.get("left", ())}
        assert done.returncode == (1 if outcome["left"] or "error" in outcome else 0)
        assert (read_tree(repository) if self.in_git else {}) == before, "git's own files were written"
        return outcome

    def check(self, turns, outcome):
        """Compare the tree with the oracle, after some turns have been taken back."""
        if outcome.get("code") == "other-branch":
            assert not differences(self.tree, read_tree(self.box.project))
            return
        expected = self.expect(turns)
        tree = read_tree(self.box.project)
        wrong = {path: sides for path, sides in differences(expected.tree, tree).items() if expected.is_certain(path)}
        assert not self.persons_lines(turns) - lines_in(tree.values()), "lines of the person's were lost"
        assert not wrong, "expected, and found"
        assert not [path for path in outcome["left"] if expected.is_certain(path)], "left without a clash"
        for path in outcome["left"]:
            assert self.tree.get(path) in (None, tree.get(path)), f"{path} was named as left, but changed"
        changed = differences(self.tree, tree)
        files = {path for path, sides in changed.items() if {"file", "link"} & set(map(kind_of, sides))}
        assert {os.path.relpath(path, self.box.project) for path in outcome.get("restored", ())} == files

    def check_undo(self, outcome):
        """Undoing a restore or an undo gives the present. Return the outcome of that."""
        if outcome.get("id"):
            outcome = self.command("undo", outcome["id"])
            assert "error" not in outcome
        assert not differences(self.tree, read_tree(self.box.project)), "the present, and what the undo gave"
        return outcome

    def keep(self, turns, outcome):
        """Go on from what a restore or an undo has left."""
        self.undone |= {number for number, change in self.standing(turns).items() if change.path not in outcome["left"]}
        self.observe("restore", "kept")

    def listed_turns(self, session):
        listed = self.box.run("turns", "--json", "--session", session).out
        return [json.loads(line) for line in listed.splitlines()]


def restore_to_each_prompt(day):
    for turn in day.turns:
        outcome = day.command("restore", "--to", turn)
        day.check(day.since(turn), outcome)
        day.check_undo(outcome)
        if outcome["left"]:
            day.check_undo(day.command("restore", "--to", turn, "--force"))


def undo_and_redo_the_last_turn(day):
    files = [change for change in day.standing(day.turns).values() if not day.is_ignored(change.path)]
    files = [change for change in files if {"file", "link"} & {kind_of(change.before), kind_of(change.after)}]
    cards = [card for card in day.box.log("--all") if card["tool"] not in ("undo", "restore")]
    if not files or not cards:
        return
    turn = cards[-1]["turn"]
    outcome = day.command("undo", cards[-1]["id"], "--turn")
    if "error" in outcome:
        assert day.expect([turn]).clashes or outcome["code"] == "other-branch", "refused without a clash"
        day.check_undo(outcome)
        return
    day.check([turn], outcome)
    undone = read_tree(day.box.project)
    redo = day.check_undo(outcome)
    again = day.command("undo", redo["id"])
    assert not differences(undone, read_tree(day.box.project))
    day.check_undo(again)


def restore_once(day, session):
    """Take back a session's last turn for good. Say whether there was one, and all of it went back."""
    turn = next((turn["id"] for turn in day.listed_turns(session) if turn["back"] == 1), None)
    outcome = day.command("restore", "--session", session)
    if not turn:
        assert outcome["code"] == "not-found"
        own = [turn for turn in day.turns if day.turns[turn] == session]
        if own:
            day.check(own, outcome)
        return False
    assert outcome.get("code") in (None, "other-branch", "not-found")
    day.check(day.since(turn), outcome)
    if outcome.get("id"):
        day.keep(day.since(turn), outcome)
    return bool(outcome.get("id")) and not outcome["left"]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_day_can_be_taken_back(box, seed):
    box.start_seconds = 0  # A day makes its own pauses.
    day = Day(box, seed)
    day.work(MOVES // 2)
    undo_and_redo_the_last_turn(day)
    if day.random.random() < 0.5:
        restore_once(day, "first")
    day.work(MOVES // 2)
    restore_to_each_prompt(day)
    for session in day.sessions:
        tries = (restore_once(day, session) for _ in range(len(day.turns) + 1))
        assert not all(tries), "restore never runs out of turns"


def timeline_of_a_day(root, bytecode, seed, prelude):
    box = SteadySandbox(root, bytecode)
    with served_by_worker(box, prelude):
        Day(box, seed).work(2 * MOVES)
    assert box.errors() == ""
    facts = "path, call.name, doubt, shown, is_ignored, is_by_product, old_blob, old_mode, new_blob, new_mode"
    rows = box.sql(f"SELECT {facts} FROM change LEFT JOIN call ON call = call.id ORDER BY change.id")
    return [(os.path.relpath(path, box.project), *rest) for path, *rest in rows if ".git" not in path]


@pytest.mark.parametrize("seed", SEEDS[: len(SEEDS) // 2])
def test_the_watcher_changes_nothing_in_the_timeline(tmp_path, bytecode, seed):
    walked = timeline_of_a_day(tmp_path / "walked", bytecode, seed, "hooks.start_watching = lambda _: None")
    assert timeline_of_a_day(tmp_path / "heard", bytecode, seed, "") == walked != []
    assert timeline_of_a_day(tmp_path / "polled", bytecode, seed, NO_INOTIFY) == walked
