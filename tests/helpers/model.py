"""An oracle for going back, which uses neither the product nor git."""

import os
import re
import stat
from pathlib import PurePosixPath
from typing import NamedTuple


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
