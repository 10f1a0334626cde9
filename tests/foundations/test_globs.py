import fnmatch
import random

import pytest

import agentdoc_hooks as hooks


@pytest.mark.parametrize(
    "pattern, path, expected",
    [
        ("docs/**/*.md", "docs/a.md", True),
        ("docs/**/*.md", "docs/x/y/a.md", True),
        ("docs/**/*.md", "src/docs/a.md", False),
        ("**/CHANGELOG.md", "CHANGELOG.md", True),
        ("**/CHANGELOG.md", "MYCHANGELOG.md", False),
        ("*.md", "docs/a.md", False),
        ("build/", "build/a/b", True),
        ("build/**", "build", False),
        ("./a?.[ch]", "ab.c", True),
        ("[!a-c]", "b", False),
        ("a[", "a[", True),
        ("caf\u00e9/", "cafe\u0301/a", True),
        ("cafe\u0301.*", "caf\u00e9.txt", True),
        ("*", "line\nbreak", True),
        ("*a" * 40 + "b", "a" * 200, False),
        ("**/" * 40 + "b", "a/" * 200 + "a", False),
    ],
)
def test_examples(pattern, path, expected):
    assert hooks.glob_matches(pattern, path) == expected


def test_one_name_matches_as_with_fnmatch():
    rng = random.Random(0)
    for _ in range(5000):
        pattern = "".join(rng.choices(["a", "b", ".", "*", "?", "[ab]", "[!a]", "[a-c]"], k=rng.randrange(6)))
        name = "".join(rng.choices("abc.", k=rng.randrange(6)))
        if name and pattern and "**" not in pattern:  # Two stars are for folders.
            assert hooks.glob_matches(pattern, name) == fnmatch.fnmatchcase(name, pattern), (pattern, name)


def test_paths_match_as_in_git(box):
    rng = random.Random(1)
    folders = ["/".join(rng.choices(["a", "b", "ab"], k=rng.randrange(4))) for _ in range(40)]
    paths = {f"{folder}/{rng.choice(['x.md', 'y.py'])}".lstrip("/") for folder in folders}
    box.commit(dict.fromkeys(paths, ""))
    for _ in range(60):
        parts = [*rng.choices(["a", "b", "*", "a*", "**"], k=rng.randrange(4)), rng.choice(["*.md", "x.md", "?.*"])]
        pattern = "/".join(parts)
        expected = set(box.git("ls-files", f":(glob){pattern}").split())
        assert {path for path in paths if hooks.glob_matches(pattern, path)} == expected, pattern
