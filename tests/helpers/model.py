"""An oracle for going back, which uses neither the product nor git, and a sandbox quick enough to ask it often."""

import contextlib
import json
import os
import re
import stat
import subprocess
from pathlib import PurePosixPath
from typing import NamedTuple

from sandbox import Sandbox

# Reads one request a line, and runs each in a fork. So no state outlives a run, and a run may be killed.
SERVER = """
import argparse, datetime, difflib, hashlib, select, shutil, signal, subprocess, traceback
def serve(arguments, stdin, prelude, folder):
    pipes = [os.pipe() for _ in range(3)]
    child = os.fork()
    if not child:
        try:
            for number, pipe in enumerate(pipes):
                os.dup2(pipe[number > 0], number)
                os.close(pipe[0])
                os.close(pipe[1])
            sys.stdin, sys.stdout, sys.stderr = open(0), open(1, "w"), open(2, "w")
            os.chdir(folder)
            exec(prelude, globals())
            status = hooks.main(arguments)
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(status)
        except BaseException:
            traceback.print_exc()
            os._exit(70)
    for number, pipe in enumerate(pipes):
        os.close(pipe[number > 0])
    with open(pipes[0][1], "w") as file:
        file.write(stdin)
    with open(pipes[1][0]) as out, open(pipes[2][0]) as err:
        return out.read(), err.read(), os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
for line in sys.stdin:
    print(json.dumps(serve(*json.loads(line))), flush=True)
sys.exit()
"""


class Done(NamedTuple):
    out: str
    err: str
    returncode: int


class ForkingSandbox(Sandbox):
    """A sandbox that starts Python once. Use it as a context manager."""

    def __enter__(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.server = subprocess.Popen(self.argv(prelude=SERVER), env=self.env, cwd=self.root, text=True, **pipes)
        return self

    def __exit__(self, *_):
        self.server.kill()
        with contextlib.suppress(BrokenPipeError):
            self.server.stdin.close()
        self.server.stdout.close()
        self.server.wait()

    def run(self, *arguments, status=0, prelude="", stdin="", env=None):
        assert env is None
        request = [list(map(str, arguments)), stdin, prelude, str(self.project)]
        print(json.dumps(request), file=self.server.stdin, flush=True)
        done = Done(*json.loads(self.server.stdout.readline()))
        assert status is None or done.returncode == status, done.out + done.err
        assert "Traceback" not in done.err and "internal error" not in done.err, done.err
        return done


# Trees


class Node(NamedTuple):
    """What is at a path. None stands for nothing."""

    kind: str  # "file", "link" or "folder".
    data: bytes = b""
    mode: int = 0


def read_tree(folder, prefix=""):
    """Return all that is under a folder, apart from `.git`, by relative path."""
    tree = {}
    for name in sorted(set(os.listdir(folder)) - {".git"}):
        path = folder / name
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode):
            tree[prefix + name] = Node("link", os.fsencode(os.readlink(path)))
        elif stat.S_ISDIR(mode):
            tree[prefix + name] = Node("folder", b"", stat.S_IMODE(mode))
            tree.update(read_tree(path, f"{prefix}{name}/"))
        else:
            tree[prefix + name] = Node("file", path.read_bytes(), stat.S_IMODE(mode))
    return tree


def differences(old, new):
    """Return both sides of each path at which two trees differ."""
    pairs = {path: (old.get(path), new.get(path)) for path in sorted({*old, *new})}
    return {path: pair for path, pair in pairs.items() if pair[0] != pair[1]}


def kind_of(node):
    return node.kind if node else None


def folders_above(path):
    return [str(folder) for folder in PurePosixPath(path).parents][:-1]


def lines_in(nodes):
    return {line for node in nodes if kind_of(node) == "file" for line in node.data.splitlines()}


def parts_of(data):
    """Split a text into zones, one for each author, and the dividers between them. Dividers have odd indexes."""
    return re.split(rb"((?:= .*\n)+)", data)


# Going back


class Change(NamedTuple):
    author: str  # A turn's id, or "person".
    path: str
    before: Node
    after: Node


class Clash(Exception):
    """Somebody else has changed the very thing that is to go back."""


def reverse_value(before, after, now):
    if now == after:
        return before
    if before in (after, now):
        return now
    raise Clash


def reverse(before, after, now):
    """Take one change out of what is at its path now. Each zone of a text, and the mode, goes back by itself."""
    if now in (before, after):
        return before
    if not before or not after or not now or not before.kind == after.kind == now.kind:
        raise Clash
    mode = before.mode if now.mode == after.mode else now.mode
    texts = [parts_of(node.data) for node in (before, after, now)]
    if not texts[0][1::2] == texts[1][1::2] == texts[2][1::2]:
        return Node(now.kind, reverse_value(before.data, after.data, now.data), mode)
    return Node(now.kind, b"".join(map(reverse_value, *texts)), mode)


def stays_though_ignored(old, now):
    """Of ignored files, new ones stay."""
    return kind_of(now) == "file" and not old


class Expectation:
    """The tree that taking back some changes should give. It holds everywhere but at `clashes`."""

    def __init__(self, present, changes, is_ignored):
        self.tree = dict(present)
        self.clashes = set()
        for path in {change.path for change in changes}:
            node = present.get(path)
            try:
                for change in reversed(changes):
                    if change.path == path:
                        node = reverse(change.before, change.after, node)
            except Clash:
                self.clashes.add(path)
                continue
            if is_ignored(path) and node and b"\0" in node.data and present.get(path):
                self.clashes.add(path)  # Whether it goes back depends on who first made it.
            if not (is_ignored(path) and stays_though_ignored(node, present.get(path))):
                self.tree[path] = node
        self.tree = {path: node for path, node in self.tree.items() if node}
        self.fit_folders(present)

    def fit_folders(self, present):
        """A folder stays, or comes back, for what it holds. Where a file needs its place, that is a clash."""
        for path in list(self.tree):
            for folder in folders_above(path):
                if folder not in self.tree and kind_of(present.get(folder)) == "folder":
                    self.tree[folder] = present[folder]
                elif kind_of(self.tree.get(folder)) != "folder":
                    self.clashes.add(folder)

    def is_certain(self, path):
        """Say whether no clash is at a path, above it or below it."""
        return not any(path in (clash, *folders_above(clash)) or clash in folders_above(path) for clash in self.clashes)
