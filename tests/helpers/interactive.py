"""The real client in a pseudo-terminal, with a person's keys."""

import contextlib
import json
import time

from client import Model
from terminal import Terminal


class Screen(Terminal):
    def expect(self, words):
        """Wait for words that have not been drawn so far. The client draws spaces by moving the cursor."""
        self.wait_for(lambda: "".join(words.split()) in "".join(self.text().split()))
        self.passed = len(self.output)

    def answer(self, key, until):
        """Press a key until it has worked. A new dialog ignores keys, and a quick second Esc rewinds."""
        for _ in range(10):
            self.type(key)
            end = time.monotonic() + 4
            while time.monotonic() < end:
                self.read()
                if until():
                    return
        raise AssertionError("\n".join(self.rows()))

    def submit(self, prompt):
        self.type(prompt)
        self.expect(prompt)
        self.type("\r")


@contextlib.contextmanager
def session(client, *steps, allowed="Read", tokens=1000, size=(50, 120), flags=()):
    box, client.model = client.box, Model(steps, tokens)
    box.prepare_for_client()
    settled = {
        "hasCompletedOnboarding": True,
        "customApiKeyResponses": {"approved": [client.env()["ANTHROPIC_API_KEY"]]},
        "projects": {str(box.project): {"hasTrustDialogAccepted": True}},
    }
    box.write(box.home / ".claude.json", json.dumps(settled))
    argv = [client.binary, *flags, "--permission-mode", "default", "--allowedTools", allowed, "--", "work"]
    with client.model, Screen(box, argv, client.env(), size=size) as screen:
        try:
            yield screen
        finally:
            client.model.shutdown()
