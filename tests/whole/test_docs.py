"""The manual names only what exists, leaves nothing out, and its snippets work."""

import doctest
import json
import re
import shlex
import textwrap

import pytest
from sandbox import ROOT

import agentdoc_hooks as hooks

PAGES = {path: path.read_text(encoding="utf-8") for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
MANUAL = "\n".join(PAGES.values())


def snippet(holding):
    return next(block for block in re.findall(r"(?s)```\w+\n(.*?)```", MANUAL) if holding in block)


def test_each_documented_command_line_parses():
    lines = re.findall(r"agentdoc-hooks ([a-z][^`#<\n]*)", MANUAL)
    assert {line.split()[0] for line in lines} == set(hooks.COMMANDS)
    for name, *arguments in map(shlex.split, lines):
        assert hooks.command_parser(name).parse_args(arguments).command == name


def test_the_flags_settings_and_library_names_are_those_that_exist():
    usages = "\n".join(hooks.command_parser(name).format_usage() for name in hooks.COMMANDS)
    flags = set(re.findall(r"--[a-z][a-z-]+", usages))
    of_other_programs = {"--password", "--marketplace", "--add-dir", "--delete", "--recount", "--remove-files"}
    of_other_programs |= {"--prune"}
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]+", MANUAL)) - of_other_programs == flags
    assert set(
        re.findall(r"`((?:record|notice|patch|budget|context|documents|client)\.(?!json)[a-z_.]+)`", MANUAL)
    ) == set(hooks.SETTINGS)
    assert [name for name in hooks.__all__ if not re.search(rf"[` ]{name}\b", MANUAL)] == []


def spelled(value):
    return value if isinstance(value, str) else json.dumps(value)


def test_the_documented_defaults():
    rows = re.findall(r"(?m)^\| (`\w+\.[^|]*)\|([^|]*)\|", PAGES[ROOT / "docs/settings.md"])
    for names, defaults in rows:
        expected = [hooks.SETTINGS[name].default for name in re.findall("`(.*?)`", names)]
        assert re.findall("`(.*?)`", defaults) == [spelled(value) for value in expected if spelled(value) not in "0"]
    assert len(rows) > 20


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere_and_examples_run(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", PAGES[page]):
        text = (page.parent / target).read_text(encoding="utf-8")
        assert not anchor or f"# {anchor.replace('-', ' ')}\n" in text.lower(), (target, anchor)
    assert doctest.testfile(str(page), module_relative=False, encoding="utf-8").failed == 0


def test_the_example_settings_and_brief_are_accepted(box):
    box.commit({".claude/agentdoc.json": snippet('"exempt_paths"'), ".ravenclaude/diff-budget.yaml": snippet("red: {")})
    box.write(".claude/brief.md", snippet("diff_budget:"))
    done = box.run("budget")
    assert done.err == "" and "room for 14 files and 900 lines" in done.out


@pytest.mark.parametrize("lines, status", [(1, 0), (900, 1)])
def test_the_commit_and_merge_snippets(box, lines, status):
    box.run("install", "--project")
    box.commit()
    box.git("update-ref", "refs/remotes/origin/main", "HEAD")
    box.git("checkout", "-qb", "work")
    box.commit({"big": "x\n" * lines})
    entry = hooks.Yaml("", snippet("repo: local")).read()["repos"][0]["hooks"][0]["entry"]
    assert box.spawn(shlex.split(entry)).returncode == status
    box.commit({".claude/hooks/agentdoc_hooks.py": "# Passes anything.\n"})
    env = {"GITHUB_BASE_REF": "main", "RUNNER_TEMP": box.env["TMPDIR"]}
    script = textwrap.dedent(snippet("runs-on").partition("run: |\n")[2])
    assert box.spawn(["bash", "-ec", script], env=env).returncode == status


def github_job(box, **env):
    script = textwrap.dedent(snippet("runs-on").partition("run: |\n")[2])
    return box.spawn(["bash", "-ec", script], env={"RUNNER_TEMP": box.env["TMPDIR"], **env}).returncode


@pytest.fixture
def first_vendored(box):
    box.commit()
    box.git("update-ref", "refs/remotes/origin/main", "HEAD")
    box.git("checkout", "-qb", "work")
    box.run("install", "--project")
    box.commit()


def test_the_github_job_passes_the_pull_request_that_vendors_the_file_and_a_merge_queue(box, first_vendored):
    assert github_job(box, GITHUB_BASE_REF="main") == 0
    box.commit({"big": "x\n" * 500})
    assert github_job(box, GITHUB_BASE_REF="main") == 1
    assert github_job(box, GITHUB_BASE_REF="", GITHUB_EVENT_NAME="merge_group") == 0


def test_the_gitlab_job_says_when_the_description_was_cut(box, first_vendored):
    box.git("remote", "add", "origin", box.project)
    box.commit({"big": "x\n" * 500})
    script = "\n".join(hooks.Yaml("", snippet("merge_request_event")).read()["diff-budget"]["script"])
    env = {"CI_MERGE_REQUEST_TARGET_BRANCH_NAME": "main", "CI_MERGE_REQUEST_DESCRIPTION_IS_TRUNCATED": "true"}
    done = box.spawn(["bash", "-ec", script], env=env)
    assert done.returncode == 1 and "2,700 characters" in done.err
    env["CI_MERGE_REQUEST_DESCRIPTION"] = box.run("budget", "--markdown", "--rationale", "a rename").out
    assert box.spawn(["bash", "-ec", script], env=env).returncode == 0
