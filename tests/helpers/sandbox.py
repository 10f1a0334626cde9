"""A scratch HOME and project, and the product run inside them with an otherwise empty environment."""

import contextlib
import copy
import itertools
import json
import os
import sqlite3
import subprocess
import sys
import time
from datetime import datetime, timezone
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODULE = ROOT / "agentdoc_hooks.py"
HELPERS = ROOT / "tests/helpers"
PYTHON = os.path.realpath(sys.executable)
# Whether to make the long runs: the tests marked `long`, and the full counts of those that scale.
LONG = os.environ.get("AGENTDOC_LONG_TESTS") == "1"
# One payload of each kind, as Claude Code 2.1.358 sent it. test_client_record.py checks that it still does.
PAYLOADS = json.loads((HELPERS / "payloads.json").read_text(encoding="utf-8"))
IDENTITY = {f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")}
# Imports the module, so that its bytecode is cached between tests, and runs a test's prelude before `main`.
RUNNER = """
import json, os, sys
sys.path.insert(0, sys.argv.pop(1)); sys.pycache_prefix = sys.argv.pop(1)
import agentdoc_hooks as hooks
sys.pycache_prefix = None
exec(sys.argv.pop(1))
sys.exit(hooks.main())
"""
# The start of a prelude that delivers events by itself.
IN_PROCESS = f"""
sys.path.append({str(HELPERS)!r})
sys.dont_write_bytecode = True
from in_process import deliver
"""
# A prelude under which permissions hold even for root, which gives up its capabilities.
UNPRIVILEGED = """
if os.geteuid() == 0:
    import ctypes
    assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
"""


def days_later(days):
    """Return a prelude under which the clock is ahead."""
    return f"""
import time
time.time = lambda now=time.time: now() + {days} * 86400
"""


def released_source(commit):
    """Return the module as a release had it, or nothing where the history is missing."""
    return subprocess.run(["git", "-C", ROOT, "show", f"{commit}:agentdoc_hooks.py"], capture_output=True).stdout


def with_text(done):
    done.out, done.err = (data.decode("utf-8", "replace") for data in (done.stdout, done.stderr))
    return done


class Sandbox:
    timeout = 120  # Seconds that a program may take.
    source = ROOT  # The folder of the module that it runs.

    def __init__(self, root, bytecode):
        self.root, self.bytecode = root.resolve(), bytecode
        self.home, self.project = self.root / "home", self.root / "project"
        self.claude = self.home / ".claude"
        self.state, self.cache = self.home / ".local/state/agentdoc", self.home / ".cache/agentdoc"
        self.spool = self.state / "events.jsonl"
        for folder in (self.home, self.project, self.root / "tmp"):
            folder.mkdir(parents=True)
        self.env = {
            "HOME": str(self.home),
            "PATH": f"{os.path.dirname(PYTHON)}:/usr/local/bin:/usr/bin:/bin",
            "TMPDIR": str(self.root / "tmp"),
            "LANG": "C.UTF-8",
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        self.session, self.turn = "session-1", "turn-0"
        self.numbers = itertools.count(1)
        self.prelude = ""  # It runs before every call's own.

    # Files

    def write(self, name, content):
        path = self.project / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def read(self, name):
        return (self.project / name).read_bytes().decode()

    def tree(self):
        """Every file in the project, with its bytes and mode."""
        paths = [path for path in self.project.rglob("*") if ".git" not in path.parts and path.is_file()]
        return {str(path.relative_to(self.project)): (path.read_bytes(), path.stat().st_mode) for path in paths}

    def picture(self, folder=None):
        """Every file, link and folder, with its bytes or target and its mode."""
        top = folder or self.project
        found = {}
        for parent, folders, files in os.walk(top):
            folders[:] = [name for name in folders if name != ".git"]
            for path in (Path(parent, name) for name in folders + files if name != ".git"):
                content = os.readlink(path) if path.is_symlink() else path.read_bytes() if path.is_file() else None
                found[str(path.relative_to(top))] = (content, oct(path.lstat().st_mode))
        return found

    def fill(self, files):
        for name, content in files.items():
            self.write(name, content)

    def names(self, paths):
        return sorted(os.path.relpath(path, self.project) for path in paths)

    def configure(self, where="user", **parts):
        self.write((self.claude if where == "user" else self.project / ".claude") / "agentdoc.json", json.dumps(parts))

    def stored(self):
        """Everything that the product has stored, as one run of bytes."""
        paths = [path for folder in (self.state, self.cache) for path in folder.rglob("*") if path.is_file()]
        return b"\n".join(path.read_bytes() for path in paths if ".bytecode" not in path.parts)

    def records(self):
        return [json.loads(line) for line in self.spool.read_bytes().splitlines()]

    def sql(self, statement, *values):
        """Run a statement on the timeline, as only a test of damage or of passing time should."""
        with contextlib.closing(sqlite3.connect(self.state / "timeline.db")) as database, database:
            return database.execute(statement, values).fetchall()

    def copies_of(self, text):
        """The stored files that hold just some text."""
        return [path for path in self.cache.rglob("*") if path.is_file() and path.read_bytes() == text.encode()]

    def git_state(self, cwd=None):
        """HEAD, the refs, the stash and the index."""
        commands = "cat .git/HEAD; git for-each-ref; git stash list --format='%H %gs'; git ls-files --stage"
        return self.shell(commands, cwd=cwd)

    def errors(self):
        log = self.state / "errors.log"
        return log.read_text(encoding="utf-8") if log.exists() else ""

    # Programs

    def env_with(self, changes):
        return {name: value for name, value in {**self.env, **(changes or {})}.items() if value is not None}

    def usual_folder(self):
        return self.project if self.project.is_dir() else self.root

    def spawn(self, argv, stdin=b"", env=None, cwd=None, **options):
        stdin = stdin if isinstance(stdin, bytes) else stdin.encode()
        options.update(env=self.env_with(env), cwd=cwd or self.usual_folder(), timeout=self.timeout)
        return with_text(subprocess.run(argv, input=stdin, capture_output=True, **options))

    def shell(self, command, **options):
        """Run a command that no hook hears of."""
        done = self.spawn(["bash", "-ec", command], env=IDENTITY, **options)
        assert done.returncode == 0, done.err
        return done.out

    def whole_prelude(self, prelude):
        return f"{self.prelude}\n{prelude}"

    def runner(self, prelude):
        return [PYTHON, "-I", "-S", "-c", RUNNER, str(self.source), str(self.bytecode), prelude]

    def argv(self, *arguments, prelude=""):
        return [*self.runner(self.whole_prelude(prelude)), *map(str, arguments)]

    def start(self, arguments, prelude, **options):
        return self.spawn(self.argv(*arguments, prelude=prelude), **options)

    def run(self, *arguments, status=0, prelude="", **options):
        done = self.start(arguments, prelude, **options)
        assert status is None or done.returncode == status, done.out + done.err
        assert "Traceback" not in done.err and "internal error" not in done.err, done.err
        return done

    def prepare_for_client(self):
        """A real client is about to start. A plain sandbox leaves the installed copies to themselves."""

    def git(self, *arguments, **options):
        identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "protocol.file.allow=always"]
        done = self.spawn(["git", *identity, *map(str, arguments)], **options)
        assert done.returncode == 0, done.err
        return done.out

    def commit(self, files=None):
        if not (self.project / ".git").exists():
            self.git("init", "-q", "-b", "main")
        for name, content in (files or {}).items():
            self.write(name, content)
        self.git("add", "-A")
        self.git("commit", "-q", "--allow-empty", "-m", "commit")

    def log(self, *arguments, **options):
        return [json.loads(line) for line in self.run("log", "--json", *arguments, **options).out.splitlines()]

    def turns(self, *arguments, **options):
        return [json.loads(line) for line in self.run("turns", "--json", *arguments, **options).out.splitlines()]

    def restore(self, *arguments, **options):
        return json.loads(self.run("restore", "--yes", "--json", *arguments, **options).out)

    def undo(self, *arguments, **options):
        return json.loads(self.run("undo", "--yes", "--json", *arguments, **options).out)

    def install(self, *arguments):
        """Install where that is only the set-up. It skips the sample edit, which compiles the module anew."""
        return self.run("install", *arguments, prelude="hooks.try_sample_edit = lambda *_: ''")

    def registered(self, folder=None):
        settings = json.loads(((folder or self.claude) / "settings.json").read_text(encoding="utf-8-sig"))
        return settings["hooks"]["PreToolUse"][-1]["hooks"][0]["command"]

    # Events

    def payload(self, name, tool=None, **fields):
        real = PAYLOADS.get(f"{name} {tool}") or PAYLOADS.get(name) or PAYLOADS[f"{name} Bash"]
        payload = copy.deepcopy(real)
        payload.update(session_id=self.session, cwd=str(self.project), transcript_path=str(self.root / "chat.jsonl"))
        payload.update({"prompt_id": self.turn} if "prompt_id" in real else {})
        return {**payload, **({"tool_name": tool} if tool else {}), **fields}

    def send(self, name, tool=None, env=None, prelude="", **fields):
        """Deliver one event, and return the reply with its `hookSpecificOutput` flattened into it."""
        stdin = json.dumps(self.payload(name, tool, **fields))
        done = self.run(name, stdin=stdin, env=env, prelude=prelude)
        assert done.err == ""
        reply = json.loads(done.out) if done.out else {}
        return {**reply.pop("hookSpecificOutput", {}), **reply}

    def send_all(self, payloads):
        """Deliver many events from one process, which is far quicker, and return their replies."""
        prelude = IN_PROCESS + "print(json.dumps([deliver(each) for each in json.load(sys.stdin)])); sys.exit()"
        return json.loads(self.run(stdin=json.dumps(payloads), prelude=prelude).out)

    def prompt(self, text="go"):
        self.turn = f"turn-{next(self.numbers)}"
        return self.send("UserPromptSubmit", prompt=text)

    def begin(self, tool, arguments, **fields):
        call = Call(self, tool, {"tool_use_id": f"toolu_{next(self.numbers)}", "tool_input": arguments, **fields})
        call.reply = self.send("PreToolUse", tool, **call.fields)
        return call

    def tool_write(self, name, content, **fields):
        path = self.project / name
        text = content if isinstance(content, str) else "binary"
        call = self.begin("Write", {"file_path": str(path), "content": text}, **fields)
        response = {"type": "update" if path.exists() else "create", "filePath": str(path), "content": text}
        self.write(name, content)
        return call.end(response)

    def tool_edit(self, name, old, new, **fields):
        path, original = self.project / name, self.read(name)
        call = self.begin("Edit", {"file_path": str(path), "old_string": old, "new_string": new}, **fields)
        assert old in original
        self.write(name, original.replace(old, new, 1))
        return call.end({"filePath": str(path), "oldString": old, "newString": new, "originalFile": original})

    def tool_bash(self, command, **fields):
        call = self.begin("Bash", {"command": command}, **fields)
        status = self.spawn(
            ["bash", "-c", command], env={"CLAUDE_CODE_SESSION_ID": self.session, **IDENTITY}
        ).returncode
        return call.fail(f"Exit code {status}") if status else call.end({"stdout": "", "interrupted": False})

    def wait(self, seconds):
        time.sleep(seconds)

    def tool_script(self, script, tool="Bash", after=0, command="npm run task", **fields):
        """Make a call that names no file, and that has a script's effects after some seconds."""
        call = self.begin(tool, {"command": command}, **fields)
        if after:
            self.wait(after)
        self.shell(script)
        return call.end()

    def start_server(self, task="b1"):
        call = self.begin("Bash", {"command": "npm run dev", "run_in_background": True})
        return call.end({"backgroundTaskId": task})

    def interrupt(self, call):
        """Press Esc, which sends no event and only leaves the call's result in the transcript."""
        now = datetime.now(timezone.utc).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        result = {"type": "tool_result", "is_error": True, "tool_use_id": call.id}
        line = {"type": "user", "message": {"role": "user", "content": [result]}, "timestamp": now}
        with (self.root / "chat.jsonl").open("a") as transcript:
            transcript.write(json.dumps(line, separators=(",", ":")) + "\n")
        time.sleep(0.4)  # Nobody is back in their editor sooner.


class Call:
    """A tool call whose PreToolUse has been sent."""

    def __init__(self, box, tool, fields):
        self.box, self.tool, self.fields, self.id = box, tool, fields, fields["tool_use_id"]
        self.reply = self.result = None

    def end(self, response=None):
        self.result = self.box.send("PostToolUse", self.tool, **self.fields, tool_response=response or {})
        return self

    def fail(self, error):
        self.result = self.box.send("PostToolUseFailure", self.tool, **self.fields, error=error)
        return self

    def batch(self, response="done"):
        own = {key: self.fields[key] for key in ("tool_input", "tool_use_id")}
        agent = {key: value for key, value in self.fields.items() if key.startswith("agent_")}
        calls = [{"tool_name": self.tool, **own, "tool_response": response}]
        return self.box.send("PostToolBatch", tool_calls=calls, **agent)


def changed_lines(card):
    return [line for line in (card["diff"] or "").split("\n")[2:] if line[:1] in ("+", "-")]
