"""No secret is stored as plain text or shown, at any size and by any way into the store."""

import random

import pytest
from limits import MB
from releases import release
from sandbox import LONG, days_later

MARK = "madeUp4711"
TOKEN = f"ghp_{MARK}{MARK}{MARK}"
KEY = f"-----BEGIN PRIVATE KEY-----\n{MARK}{MARK}\n-----END PRIVATE KEY-----\n"
PADDING = "nothing to see here\n" * (6 * MB // 20)
COMMANDS = ["log --all", "log --all --patch", "log --all --json", "turns", "review", "restore --dry-run", "doctor"]


@pytest.fixture(autouse=True)
def project(box):
    box.commit({"a": "a\n", ".gitignore": ".env\n*.log\n*.tfstate\nlocal/\n"})


def assert_hidden(box, *more):
    shown = [box.run(*command.split(), status=None) for command in (*COMMANDS, *more)]
    assert MARK not in "".join(done.out + done.err for done in shown)
    assert MARK.encode() not in box.stored()


@pytest.mark.parametrize("command", ["rm {}", ": > {}"])
@pytest.mark.parametrize("name, secret", [("terraform.tfstate", MARK), ("big.log", TOKEN), ("../dump", KEY)])
def test_a_large_secret_is_sealed_and_comes_back(box, name, secret, command):
    box.write(name, PADDING + secret)
    box.prompt()
    assert MARK.encode() not in box.stored()
    box.tool_bash(command.format(name))
    assert MARK.encode() not in box.stored()
    key = box.restore()["id"]
    assert box.read(name) == PADDING + secret
    box.undo(box.undo(key)["id"])
    assert box.read(name) == PADDING + secret
    assert_hidden(box)


def test_a_private_key_among_600_deleted_files(box):
    box.fill({f"../old/{number}": KEY if number == 0 else f"{number}\n" for number in range(600)})
    box.write("../old/newest", KEY + "\n")
    before = box.picture(box.root / "old")
    box.prompt()
    box.tool_bash("rm -r ../old")
    assert_hidden(box)
    box.restore()
    assert box.picture(box.root / "old") == before


@pytest.mark.parametrize("event", ["a month", "the project moves", "the file moves"])
def test_a_copy_stays_secret(box, event):
    box.write(".env", f"A={MARK}\n")
    box.prompt()
    box.tool_bash("cp .env saved")
    name = "saved"
    if event == "a month":
        box.prelude = days_later(31)
        box.send("SessionStart")
    elif event == "the project moves":
        box.project = box.project.rename(box.root / "moved")
    else:
        name = box.project.joinpath("saved").rename(box.project / "other").name
    box.prompt()
    box.tool_script(f"echo B=1 >> {name}")
    assert_hidden(box)


def test_purge_leaves_a_paths_text_nowhere(box):
    box.prompt()
    box.tool_edit("a", "a", f"key = '{MARK}'")
    box.tool_bash(f"echo {MARK} >> a")
    box.run("review", "keep")
    box.send("Stop")
    box.write("a", "mended\n")
    box.run("purge", "a", "--yes")
    assert_hidden(box)
    assert len(box.log("--all")) == 2 and box.records()


@pytest.mark.parametrize("start", ["whsec_", "SG.", "sk_live_", "ghp_", "xoxb-"])
def test_commands_and_prompts_know_the_tokens_that_files_do(box, start):
    box.prompt(f"use {start}{MARK}{MARK}")
    box.tool_bash(f": {start}{MARK}{MARK}; echo b > a")
    assert_hidden(box)


def test_a_shell_profile_is_tested_as_an_ignored_file_is(box):
    profile = box.write(box.home / ".zshrc", f"export DB_PASSWORD={MARK}\n")
    box.prompt()
    box.tool_script(f"echo 'alias l=ls' >> {profile}")
    assert_hidden(box)
    box.restore()
    assert profile.read_text() == f"export DB_PASSWORD={MARK}\n"


def test_what_format_2_kept_plain_is_sealed_and_still_comes_back(box):
    profile = box.write(box.home / ".zshrc", f"export DB_PASSWORD={MARK}\n")
    box.fill({"terraform.tfstate": PADDING + MARK, "big.log": PADDING + TOKEN})
    before = box.picture(), profile.read_text()
    with release(box, "0.3.0"):
        box.prompt()
        box.tool_bash(f"rm terraform.tfstate; : whsec_{MARK}{MARK}")
        box.tool_script(f"echo 'alias l=ls' >> {profile}")
        box.send("Stop")
    assert box.stored().count(MARK.encode()) > 4
    box.send("SessionStart")
    assert_hidden(box)
    box.restore()
    assert (box.picture(), profile.read_text()) == before


def test_a_large_secret_that_grows_and_is_then_moved_stays_one(box):
    box.write("run.log", f"sent {TOKEN}\n{PADDING}")
    box.prompt()
    box.tool_bash("echo more >> run.log")
    box.tool_script("mv run.log kept")
    box.prompt()
    assert_hidden(box)


PLANTED = {
    ".env": f"A={MARK}\n",
    "local/settings.json": f'{{"password": "{MARK}"}}\n',
    "local/deploy": KEY,
    "run.log": f"sent {TOKEN}\n",
    "../outside/token": TOKEN,
    "../home/.bashrc": f"export API_KEY={MARK}\n",
}
MOVES = ["rm -f {0}", "echo more >> {0}", ": > {0}", "mv {0} {0}.{1}", "cp {0} local/{1}", "rm -rf local ../outside"]


@pytest.mark.parametrize("seed", range(30 if LONG else 3))
def test_random_days_leak_nothing(box, seed):
    chance = random.Random(seed)
    box.prelude = f"hooks.QUICK_COPY_FILES = {chance.choice([0, 500])}; hooks.BULKY_FILES = {chance.choice([1, 1000])}"
    box.fill({name: text + PADDING * (chance.random() < 0.15 and TOKEN in text) for name, text in PLANTED.items()})
    for number in range(4):
        box.prompt()
        for step in range(3):
            command = chance.choice(MOVES).format(chance.choice(list(PLANTED)), f"{number}{step}")
            print(command)
            chance.choice([box.tool_bash, lambda command: box.tool_script(f"{command} || true")])(command)
        box.send("Stop")
        if chance.random() < 0.4:
            box.restore("--include-uncertain", status=None)
    assert_hidden(box, *(f"show {name} --at 1h" for name in PLANTED))
