"""The real Codex, Gemini and Copilot CLIs, run against a scripted model in a network that has only loopback."""

import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from client import Unavailable, from_npm
from sandbox import PYTHON, ROOT

URL = "http://127.0.0.1:8765"
UNSHARE = ["unshare", "-n" if os.geteuid() == 0 else "-rn"]
# Runs in the new namespace: brings loopback up, hands a listening socket to the test, and becomes the client.
GATEWAY = """
import fcntl, os, socket, struct, sys
server = socket.socket()
fcntl.ioctl(server, 0x8914, struct.pack("16sH22x", b"lo", 0x41))
server.bind(("127.0.0.1", 8765))
server.listen()
test = socket.socket(socket.AF_UNIX)
test.connect(os.path.relpath(sys.argv[1]))
socket.send_fds(test, [b"."], [server.fileno()])
os.execv(sys.argv[2], sys.argv[2:])
"""


def call(name, arguments):
    """A tool call. A step of a script is one call, a list of them, a text, or a function that returns one."""
    return {"name": name, "arguments": arguments, "id": f"call_{uuid.uuid4().hex[:20]}"}


def patch_text(*lines):
    return "\n".join(["*** Begin Patch", *lines, "*** End Patch", ""])


def update(name, old, new):
    signed = [sign + line for sign, text in (("-", old), ("+", new)) for line in text.splitlines()]
    return patch_text(f"*** Update File: {name}", "@@", *signed)


def texts_in(value):
    if isinstance(value, dict):
        return [text for part in value.values() for text in texts_in(part)]
    return [text for part in value for text in texts_in(part)] if isinstance(value, list) else [str(value)]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        events = self.server.agent.answer(request)
        is_whole = self.path.endswith(":generateContent")
        body = json.dumps(events[0]) if is_whole else "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        self.send_response(200)
        self.send_header("Content-Type", "application/json" if is_whole else "text/event-stream")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


class Agent:
    """One client in a sandbox. It plays scripts, and keeps what the model was sent."""

    def __init__(self, box):
        if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"], capture_output=True).returncode:
            raise Unavailable("no network namespace can be made here")
        self.box = box
        self.program = from_npm(self.package, f"node_modules/{self.binary}")
        self.env = {"PATH": f"{box.env['PATH']}:{os.path.dirname(shutil.which('node'))}"}
        self.steps, self.requests, self.tokens, self.output = [], [], 1000, ""
        self.prepare()

    @contextlib.contextmanager
    def serving(self, steps, arguments):
        """Serve a script, and yield the command that starts the client beside it."""
        self.steps, self.requests = list(steps), []
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False)
        server.agent = self
        door = self.box.root / uuid.uuid4().hex[:6]

        def serve():
            with listener.accept()[0] as gateway:
                server.socket.close()
                server.socket = socket.socket(fileno=socket.recv_fds(gateway, 1, 1)[1][0])
            server.serve_forever(0.02)

        with socket.socket(socket.AF_UNIX) as listener, server:
            folder = os.open(door.parent, os.O_RDONLY)  # A socket's own path may be only so long.
            listener.bind(f"/proc/self/fd/{folder}/{door.name}")
            os.close(folder)
            listener.listen()
            threading.Thread(target=serve, daemon=True).start()
            try:
                yield [*UNSHARE, PYTHON, "-I", "-c", GATEWAY, door, self.program, *arguments]
            finally:
                server.shutdown()

    def play(self, *steps, prompt="work", resume=False, cwd=None):
        with self.serving(steps, self.arguments(prompt, resume)) as argv:
            done = self.box.spawn(argv, env=self.env, cwd=cwd)
        self.output = done.out + done.err
        assert not self.steps, self.output[-3000:]
        return self

    def answer(self, request):
        step = "done"
        if request.get("tools"):
            self.requests.append(request)
            step = self.steps.pop(0) if self.steps else step
        step = step() if callable(step) else step
        return self.events(step if isinstance(step, list) else [step])

    def after(self, step):
        """All that the model was newly told after a step; step 0 is the prompt."""
        items = self.requests[step].get("input") or self.requests[step]["contents"]
        own = [
            number
            for number, item in enumerate(items)
            if item.get("role") in ("assistant", "model") or ("name" in item and item["call_id"].startswith("call_"))
        ]
        return "\n".join(texts_in(items[max(own, default=-1) + 1 :]))

    def everything(self):
        return "\n".join(map(self.after, range(len(self.requests))))

    def events(self, parts):
        """A reply in OpenAI's Responses API."""
        items = [self.item(part) for part in parts]
        response = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "model": "scripted", "created_at": 0}
        usage = {"input_tokens": self.tokens, "output_tokens": 0, "total_tokens": self.tokens}
        yield_item = functools.partial(dict, type="response.output_item.done")
        return [
            {"type": "response.created", "response": {**response, "status": "in_progress", "output": []}},
            *(yield_item(output_index=number, item=item) for number, item in enumerate(items)),
            {
                "type": "response.completed",
                "response": {**response, "status": "completed", "output": items, "usage": usage},
            },
        ]

    @staticmethod
    def item(part):
        if isinstance(part, str):
            content = [{"type": "output_text", "text": part, "annotations": []}]
            return {"type": "message", "id": f"msg_{uuid.uuid4().hex}", "role": "assistant", "content": content}
        named = {"id": f"fc_{part['id']}", "call_id": part["id"], "name": part["name"]}
        if isinstance(part["arguments"], str):
            return {**named, "type": "custom_tool_call", "input": part["arguments"]}
        return {**named, "type": "function_call", "arguments": json.dumps(part["arguments"])}


CODEX_CONFIG = f"""
model = "gpt-5.5"
model_provider = "scripted"
model_providers.scripted = {{ name = "scripted", base_url = "{URL}/v1", env_key = "SCRIPTED_KEY" }}
check_for_update_on_startup = false
web_search = "disabled"
analytics.enabled = false
feedback.enabled = false
otel.metrics_exporter = "none"
features = {{ apps = false, plugins = false, daemon_auto_start = false, daemon_updates = false }}
"""


class Codex(Agent):
    name = "codex"
    package = "@openai/codex@0.177.3"
    binary = "@openai/codex-*/vendor/*/bin/codex"

    def prepare(self):
        self.env["SCRIPTED_KEY"] = "made-up-key"
        self.sandbox = "workspace-write"
        self.trust = ["--dangerously-bypass-hook-trust"]  # The client's own switch for automation.
        trusted = f'projects."{self.box.project}".trust_level = "trusted"\n'
        self.box.write(self.box.home / ".codex/config.toml", CODEX_CONFIG + trusted)

    def arguments(self, prompt, resume):
        return ["exec", "--sandbox", self.sandbox, *self.trust, *(["resume", "--last"] if resume else []), prompt]

    def shell(self, command, **more):
        return call("exec_command", {"cmd": command, **more})

    def edit(self, name, old, new):
        return call("apply_patch", update(name, old, new))

    def write(self, name, text):
        return call("apply_patch", patch_text(f"*** Add File: {name}", *("+" + line for line in text.splitlines())))


class Gemini(Agent):
    name = "gemini"
    package = "@google/gemini-cli@0.72.0"
    binary = "@google/gemini-cli/bundle/gemini.js"

    def prepare(self):
        self.env.update(GEMINI_API_KEY="made-up-key", GEMINI_CLI_TRUST_WORKSPACE="true", GOOGLE_GEMINI_BASE_URL=URL)
        settings = {
            "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
            "privacy": {"usageStatisticsEnabled": False},
            "telemetry": {"enabled": False},
            "security": {"auth": {"selectedType": "gemini-api-key"}},
        }
        self.box.write(self.box.home / ".gemini/settings.json", json.dumps(settings))

    def arguments(self, prompt, resume):
        earlier = ["--resume", "latest"] if resume else []
        return ["--model", "gemini-2.5-pro", "--approval-mode", "yolo", *earlier, "-p", prompt]

    def events(self, parts):
        parts = [
            {"text": part}
            if isinstance(part, str)
            else {"functionCall": {"name": part["name"], "args": part["arguments"]}}
            for part in parts
        ]
        usage = {"promptTokenCount": self.tokens, "candidatesTokenCount": 0, "totalTokenCount": self.tokens}
        candidate = {"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}
        return [{"candidates": [candidate], "usageMetadata": usage}]

    def shell(self, command, **more):
        return call("run_shell_command", {"command": command, **more})

    def edit(self, name, old, new):
        return call("replace", {"file_path": name, "instruction": "edit", "old_string": old, "new_string": new})

    def write(self, name, text):
        return call("write_file", {"file_path": name, "content": text})


class Copilot(Agent):
    name = "copilot"
    package = "@github/copilot@1.0.102"
    binary = "@github/copilot-*/copilot"
    model = "claude-sonnet-4.5"

    def prepare(self):
        unpacked = ROOT / ".client/copilot-unpacked"  # Unpacking for each HOME would take seconds.
        unpacked.mkdir(exist_ok=True)
        self.env.update(COPILOT_OFFLINE="true", COPILOT_MODEL=self.model, COPILOT_PKG_CACHE_HOME=str(unpacked))
        self.env.update(COPILOT_PROVIDER_API_KEY="made-up-key", COPILOT_PROVIDER_WIRE_API="responses")
        self.env["COPILOT_PROVIDER_BASE_URL"] = f"{URL}/v1"

    def arguments(self, prompt, resume):
        quiet = ["--no-auto-update", "--disable-client-telemetry", "--disable-builtin-mcps"]
        return ["--allow-all-tools", *quiet, "--continue" if resume else "--trust-folder", "-p", prompt]

    def shell(self, command, **more):
        return call("bash", {"command": command, "description": "run", **more})

    def edit(self, name, old, new):
        return call("edit", {"path": str(self.box.project / name), "old_str": old, "new_str": new})

    def write(self, name, text):
        return call("create", {"path": str(self.box.project / name), "file_text": text})


class CopilotWithGpt(Copilot):
    """With such a model, its edit tool takes patches."""

    model = "gpt-5.5"
    edit = Codex.edit
    write = Codex.write
