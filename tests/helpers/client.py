"""The real Claude Code, installed from npm and run in a sandbox against a scripted model on loopback."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from sandbox import ROOT

VERSION = os.environ.get("AGENTDOC_TEST_CLIENT", "2.1.358")
BINARY = "node_modules/@anthropic-ai/claude-code-*/claude"
ALLOWED = "Bash,Read,Edit,Write,NotebookEdit,Agent"


class Unavailable(Exception):
    pass


def install(version=VERSION):
    return from_npm(f"@anthropic-ai/claude-code@{version}", BINARY)


def from_npm(package, binary):
    """Return a client's program. The first process to ask installs it, and any other waits for that."""
    folder = ROOT / ".client" / package.rpartition("/")[2]
    folder.mkdir(parents=True, exist_ok=True)
    finished = folder / "finished"  # The binary appears before npm has written all of it.
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            download(folder, package, binary)
            finished.touch()
    return min(folder.glob(binary), key=lambda path: "musl" in str(path))


def download(folder, package, binary):
    if not shutil.which("npm"):
        raise Unavailable("npm is not installed, and the real client comes from it")
    shutil.rmtree(folder / "node_modules", ignore_errors=True)  # An interrupted install may have left some.
    done = subprocess.run(["npm", "install", "--ignore-scripts", "--prefix", folder, package], capture_output=True)
    if done.returncode or not any(folder.glob(binary)):
        raise Unavailable(f"npm could not install {package}: {done.stderr.decode()[-300:]}")


def use(tool, **arguments):
    """A tool call. A step of a script is one call, a list of them, a text, or a function that returns one."""
    arguments = {key: str(value) if isinstance(value, os.PathLike) else value for key, value in arguments.items()}
    return {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex[:24]}", "name": tool, "input": arguments}


def bash(command, **options):
    return use("Bash", command=command, **options)


def read(path):
    return use("Read", file_path=path)


def write(path, content):
    return use("Write", file_path=path, content=content)


def edit(path, old, new, **options):
    return use("Edit", file_path=path, old_string=old, new_string=new, **options)


def subagent():
    """The steps after this one are the subagent's, up to and including a text."""
    return use("Agent", description="help", prompt="help", subagent_type="general-purpose", run_in_background=False)


def text_of(content):
    if isinstance(content, str):
        return content
    return "\n".join(block.get("text") or text_of(block.get("content") or "") for block in content)


def reply_events(step, model, tokens):
    yield (
        "message_start",
        {
            "message": {
                "id": f"msg_{uuid.uuid4().hex}",
                "type": "message",
                "role": "assistant",
                "model": model,
                "content": [],
                "usage": {"input_tokens": tokens, "output_tokens": 0},
            }
        },
    )
    for index, block in enumerate(step if isinstance(step, list) else [step]):
        if isinstance(block, str):
            opening, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": block}
        else:
            opening = {**block, "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield "content_block_start", {"index": index, "content_block": opening}
        yield "content_block_delta", {"index": index, "delta": delta}
        yield "content_block_stop", {"index": index}
    reason = "end_turn" if isinstance(step, str) else "tool_use"
    yield "message_delta", {"delta": {"stop_reason": reason}, "usage": {"output_tokens": 1}}
    yield "message_stop", {}


class Model(ThreadingHTTPServer):
    """Plays a script, and keeps what it was sent."""

    def __init__(self, steps, tokens=1000):
        super().__init__(("127.0.0.1", 0), ModelHandler)
        self.steps, self.tokens, self.requests, self.output = list(steps), tokens, [], []
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def answer(self, request):
        if not request.get("tools"):
            return "aside"
        self.requests.append(request)
        step = self.steps.pop(0) if self.steps else "done"
        return step() if callable(step) else step

    def after(self, step):
        """All that the model was newly told after a step; step 0 is the prompt."""
        messages = self.requests[step]["messages"]
        own = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        return "\n".join(text_of(message["content"]) for message in messages[max(own, default=-1) + 1 :])

    def everything(self):
        return "\n".join(self.after(step) for step in range(len(self.requests)))

    def result(self):
        """What a headless run prints at its end, such as a slash command's text."""
        return next(line["result"] for line in self.output if line["type"] == "result")

    def shown(self):
        """The hooks' messages to the person."""
        replies = [line.get("output") or "{}" for line in self.output if line.get("subtype") == "hook_response"]
        messages = [json.loads(reply).get("systemMessage", "") for reply in replies]
        messages += [line["text"] for line in self.output if line.get("subtype") == "ui_log"]
        return "\n".join(filter(None, messages))


class ModelHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "count_tokens" in self.path:
            kind, body = "application/json", json.dumps({"input_tokens": 1})
        else:
            events = reply_events(self.server.answer(request), request.get("model"), self.server.tokens)
            kind = "text/event-stream"
            body = "".join(f"event: {name}\ndata: {json.dumps({'type': name, **data})}\n\n" for name, data in events)
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


class Client:
    def __init__(self, box, binary):
        self.box, self.binary, self.model = box, binary, None

    def env(self):
        return {
            "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{self.model.server_port}",
            "ANTHROPIC_API_KEY": "made-up-key",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "CLAUDE_CODE_TMPDIR": self.box.env["TMPDIR"],
            "DISABLE_AUTOUPDATER": "1",
        }

    def trust_project(self):
        trusted = {"projects": {str(self.box.project): {"hasTrustDialogAccepted": True}}}
        (self.box.home / ".claude.json").write_text(json.dumps(trusted))

    def interrupt(self, *steps, once):
        """Run a turn until a condition holds, then press Ctrl-C."""
        self.box.prepare_for_client()
        self.model = Model(steps)
        argv, env = [self.binary, "-p", "work", "--allowedTools", ALLOWED], {**self.box.env, **self.env()}
        quiet = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
        with self.model, subprocess.Popen(argv, env=env, cwd=self.box.project, **quiet) as process:
            while not once() and process.poll() is None:
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            process.wait(60)
            self.model.shutdown()

    def play(self, *steps, prompt="work", flags=(), tokens=1000, env=None, expect_hook_errors=False, allowed=ALLOWED):
        """Run one turn to its end, and return the model."""
        self.box.prepare_for_client()
        self.model = model = Model(steps, tokens)
        watching = ["--output-format", "stream-json", "--verbose", "--include-hook-events"]
        try:
            argv = [self.binary, "-p", prompt, *watching, *flags, "--allowedTools", allowed]
            done = self.box.spawn(argv, env={**self.env(), **(env or {})})
        finally:
            model.shutdown()
            model.server_close()
        is_cut_off = "--max-turns" in flags
        assert is_cut_off or (done.returncode == 0 and not model.steps), done.out[-2000:] + done.err
        model.output = [json.loads(line) for line in done.out.split("\n") if line]
        failed = [line for line in model.output if line.get("outcome", "success") != "success"]
        assert expect_hook_errors or not failed, failed
        return model
