"""What is large, secret or outside the project comes back. If it could not, the person is asked, or else told."""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from limits import MB
from sandbox import UNPRIVILEGED

SMALL_LIMITS = "hooks.MAX_COPY_BYTES = 7 * 2**20\nhooks.QUICK_COPY_FILES = hooks.BULKY_FILES = 20\n"
NO_ROOM = "hooks.free_bytes = lambda _: 0\n"
TOKEN = "TOKEN=made-up-4711\n"


@pytest.fixture(autouse=True)
def project(box):
    box.prelude = SMALL_LIMITS
    box.commit(
        {"src/a.py": "a\n", ".env.example": "TOKEN=\n", ".gitignore": ".env\ndata/\n*.db\n*.mov\nnode_modules/\n"}
    )


@pytest.fixture
def belongings(box):
    box.fill({".env": TOKEN, "src/draft.py": "draft\n", "dev.db": os.urandom(6 * MB), "trip.mov": os.urandom(8 * MB)})
    box.fill({f"data/{number}.txt": f"item {number}\n" for number in range(60)})
    box.fill({box.home / f"backups/{number}": f"backup {number}\n" for number in range(60)})
    box.fill({box.home / ".bashrc": "alias l=ls\n", box.home / "blog/post": "post\n"})
    box.shell("git init -q -b main; git add .; git commit -qm post; echo more >> post", cwd=box.home / "blog")
    box.shell(f"git clone -q --no-hardlinks --bare . {box.root}/origin.git; git commit -q --allow-empty -m unpushed")


def everything(box):
    blog = box.home / "blog"
    outside = box.picture(box.home / "backups"), box.picture(blog), (box.home / ".bashrc").read_text()
    histories = [
        box.spawn(["git", "log", "--all"], cwd=box.root, env={"GIT_DIR": f"{top}/.git"}).out
        for top in (box.project, blog)
    ]
    return box.picture(), outside, histories


def second_links(*folders):
    """Git's objects stay linked while a session lasts."""
    paths = [path for folder in folders for path in folder.rglob("*") if "objects" not in path.parts]
    return [path for path in paths if path.is_file() and path.stat().st_nlink > 1]


def question(box, command, **fields):
    """Send the event, and never run the command."""
    reply = box.begin("Bash", {"command": command}, **fields).reply
    assert reply.get("permissionDecision", "ask") == "ask"
    return reply.get("permissionDecisionReason", "")


@pytest.fixture
def other_disk(box):
    if not os.access("/dev/shm", os.W_OK) or os.stat("/dev/shm").st_dev == box.root.stat().st_dev:
        pytest.skip("there is no second disk")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        yield Path(folder)


@pytest.mark.parametrize(
    "command",
    [
        "rm trip.mov",
        "rm -f *.mov *.db",
        ": > trip.mov",
        "mv dev.db trip.mov",
        "cp src/a.py trip.mov",
        "gzip -1 trip.mov",
        "rm -rf data/*",
        "rm -rf data",
        "find data -name '1*.txt' -delete",
        "find . -name '*.mov' | xargs rm",
        "cp .env.example .env",
        "git clean -fdx",
        "rm -rf .git",
        "rm -rf .git && git init -q && git add -A && git commit -qm again",
        "cd .. && rm -rf {project} && git clone -q {root}/origin.git {project}",
        "rm -rf {home}/backups {home}/blog",
        "mkdir empty; rm -rf {home}/backups/*",
        "echo other > {home}/.bashrc",
    ],
)
def test_what_a_command_names_comes_back(box, belongings, command):
    before = everything(box)
    box.prompt()
    call = box.tool_bash(command.format(project=box.project, home=box.home, root=box.root))
    assert "permissionDecision" not in call.reply and "cannot be brought back" not in str(call.result)
    box.send("Stop")
    assert everything(box) != before
    box.restore()
    assert everything(box) == before and second_links(box.project / "data", box.home / "backups") == []


@pytest.mark.parametrize(
    "script",
    [": > dev.db", "rm -r data", "rm data/1*", "echo x > data/7.txt", "rm .env", "echo other > {home}/.bashrc"],
)
def test_what_a_script_destroys_comes_back(box, belongings, script):
    before = everything(box)
    box.prompt()
    box.tool_script(script.format(home=box.home))
    box.send("Stop")
    box.restore()
    assert everything(box) == before


def test_a_destroyed_secret_is_sealed_and_can_be_purged(box):
    box.write(".env", TOKEN)
    box.prompt()
    told = box.tool_write(".env", "TOKEN=\n").result["systemMessage"]
    assert "sealed" in told and "purge .env" in told
    commands = [
        "log",
        "log --patch",
        "log --grep 4711",
        "review",
        "restore --dry-run",
        "show .env --at 1h",
        "blame .env",
    ]
    shown = [box.run(*command.split(), status=None) for command in commands]
    assert "made-up" not in "".join(done.out + done.err for done in shown) and b"made-up" not in box.stored()
    assert ".env" in box.run("review").out
    box.undo(box.restore()["id"])
    box.run("purge", ".env", "--yes")
    box.restore(status=1)
    assert box.read(".env") == "TOKEN=\n"


def test_no_copy_of_a_secret_outlasts_a_call_that_left_it_alone(box):
    box.write(".env", TOKEN)
    box.prompt()
    box.tool_script("echo b > src/a.py")
    assert list(box.cache.rglob("s-*")) == []


@pytest.mark.parametrize(
    "name, text",
    [
        (".mcp.json", '{"mcpServers": {"hub": {"env": {"HUB_TOKEN": "madeup4711madeup"}}}}'),
        (".claude/settings.local.json", '{"env": {"ANTHROPIC_API_KEY": "sk-ant-madeup4711madeup4711madeup"}}'),
        ("secrets/db_password.txt", "madeup4711"),
        (".yarnrc.yml", "npmAuthToken: madeup4711madeup\n"),
        ("serviceAccount.json", '{"private_key_id": "madeup4711"}'),
        ("config/database.yml", "production:\n  password: madeup4711\n"),
        ("local.properties", "maps.apiKey=madeup4711madeup\n"),
        ("notes.txt", "use ghp_madeup4711madeup4711madeup4711 for now\n"),
        ("compose.override.yml", "DATABASE_URL: postgres://app:madeup4711@db/app\n"),
    ],
)
def test_an_ignored_file_with_a_token_is_a_secret(box, name, text):
    box.commit({".gitignore": name + "\n"})
    box.write(name, text)
    box.prompt()
    assert b"madeup4711" not in box.stored()
    box.tool_bash(f"rm {name}")
    assert b"madeup4711" not in box.stored() and "madeup4711" not in box.run("log", name).out
    box.restore()
    assert box.read(name) == text


def test_a_loss_that_nobody_could_foresee_is_told_to_both(box, belongings):
    box.prompt()
    call = box.tool_script(": > trip.mov")
    assert "trip.mov" in call.result["systemMessage"] and "trip.mov" in call.batch()["additionalContext"]
    assert box.names(left["path"] for left in box.restore(status=1)["left"]) == ["trip.mov"]


def test_a_move_is_no_loss(box, belongings):
    before = everything(box)
    box.prompt()
    assert box.tool_script("mv trip.mov src/").result == {}
    box.restore()
    assert everything(box) == before


def test_both_are_told_when_much_is_kept(box, belongings):
    box.prelude += "hooks.MUCH_KEPT_BYTES = 2**20"
    box.prompt()
    call = box.tool_bash("rm trip.mov")
    assert "purge trip.mov" in call.result["systemMessage"] and "not free yet" in call.batch()["additionalContext"]
    box.run("purge", "trip.mov", "--yes")
    assert not list(box.cache.glob(".texts/i-*"))


@pytest.mark.parametrize(
    "command",
    ["rm -rf node_modules", "rm -rf {tmp}/work", "git stash", "rm -rf dist build", "find . -name __pycache__ -delete"],
)
def test_everyday_deletions_bring_no_question_and_keep_nothing(box, command):
    box.fill({f"{top}/{number}": "bulk\n" for top in ("node_modules/x", box.root / "tmp/work") for number in range(60)})
    box.prompt()
    box.prelude += NO_ROOM
    call = box.tool_bash(command.format(tmp=box.root / "tmp"))
    assert call.reply == {} and "brought back" not in str(call.result) and not box.copies_of("bulk\n")


@pytest.mark.parametrize("ending", ["esc", "denial", "kill"])
def test_a_hold_is_released_when_the_call_never_runs(box, belongings, ending):
    box.prompt()
    with subprocess.Popen(["sleep", "60"]) as client:
        box.env["CLAUDE_PID"] = str(client.pid)
        call = box.begin("Bash", {"command": "rm trip.mov"})
        assert second_links(box.project) == [box.project / "trip.mov"]
        if ending == "esc":
            box.interrupt(call)
            box.prompt()
        elif ending == "denial":
            call.batch("Permission to use Bash has been denied.")
        else:
            client.kill()
            client.wait()
            box.session = "next"
            box.send("SessionStart")
        client.kill()
    assert second_links(box.project) == [] and box.log("--all") == []


def test_a_kill_in_the_midst_of_a_hold_leaves_no_link_for_long(box, belongings):
    box.prompt()
    die = "link = os.link; os.link = lambda *names: (link(*names), os._exit(9))"
    payload = box.payload("PreToolUse", "Bash", tool_input={"command": "rm trip.mov"})
    box.run(stdin=json.dumps(payload), prelude=die, status=9)
    assert second_links(box.project)
    box.send("Stop")
    assert second_links(box.project) == []


def test_a_deleted_database_that_its_server_went_on_writing_is_offered_as_that_left_it(box):
    data = os.urandom(8 * MB)
    with box.write("big.db", data).open("ab", buffering=0) as server:
        box.prompt()
        box.tool_bash("rm big.db")
        server.write(b"one more row")
    assert "went on writing big.db" in str(box.restore()["notes"])
    assert (box.project / "big.db").read_bytes() == data + b"one more row"


def test_a_link_to_a_file_that_is_still_there_is_not_taken_for_its_old_text(box, belongings):
    box.prompt()
    call = box.begin("Bash", {"command": "./shrink || rm trip.mov"})
    box.shell("echo spoiled >> trip.mov")
    assert "cannot be brought back" in call.end().result["systemMessage"]
    box.restore(status=1)


def test_on_another_disk_a_copy_is_held(box, other_disk):
    video = box.write(other_disk / "trip.mov", data := os.urandom(8 * MB))
    box.prompt()
    box.tool_bash(f"rm {video}")
    box.restore()
    assert video.read_bytes() == data


def test_a_store_on_a_disk_without_hard_links(box, belongings, mount):
    box.cache.mkdir(parents=True)
    mount(box.cache, "no-links")
    before = everything(box)
    box.prompt()
    box.tool_bash(f"rm -r trip.mov {box.home}/backups")
    box.restore()
    assert everything(box) == before


def test_without_the_rights_of_root(box, belongings):
    box.prelude += UNPRIVILEGED
    box.shell("chmod 444 trip.mov; chmod 400 .env")
    before = everything(box)
    box.prompt()
    box.tool_bash("rm -rf trip.mov .env .git")
    box.restore()
    assert everything(box) == before


def test_it_asks_when_there_is_no_room(box, other_disk):
    video = box.write(other_disk / "trip.mov", os.urandom(8 * MB))
    box.prompt()
    box.prelude += NO_ROOM
    assert f"{video} (8.0 MB)" in question(box, f"rm {video}")
    box.configure("project", record={"ask": False})
    assert question(box, f"rm {video}")
    box.configure(record={"ask": False})
    assert not question(box, f"rm {video}")


def test_it_asks_about_what_must_never_be_stored(box):
    box.configure(record={"secrets": ["vault.txt"]})
    box.write("vault.txt", TOKEN)
    box.prompt()
    assert "record.secrets" in question(box, "rm vault.txt") and not question(box, "cat vault.txt; make")


@pytest.mark.parametrize("command", ["rm -rf {cache}", "rm -rf {home}/.local", "python3 agentdoc_hooks.py purge --yes"])
def test_it_asks_about_our_own_store(box, command):
    box.prompt()
    assert "the store" in question(box, command.format(cache=box.cache, home=box.home))


def test_on_a_disk_that_is_really_full_it_asks_and_fills_nothing(box):
    box.cache.mkdir(parents=True)
    if not shutil.which("mount") or box.spawn(["mount", "-t", "tmpfs", "-o", "size=4m", "none", box.cache]).returncode:
        pytest.skip("a mount is not allowed here")
    try:
        box.write("trip.mov", os.urandom(8 * MB))
        box.prompt()
        assert "no room" in question(box, "rm trip.mov") and shutil.disk_usage(box.cache).free > 3 * MB
    finally:
        subprocess.run(["umount", box.cache], check=True)


def test_doctor_lists_what_is_not_protected(box, belongings):
    box.write("node_modules/x/index.js", "bulk\n")
    box.prompt()
    checks = json.loads(box.run("doctor", "--json", status=1).out)["checks"]
    gaps = "\n".join(check["detail"] for check in checks if check["name"] == "not protected")
    assert "trip.mov" in gaps and "node_modules" in gaps and "dev.db" not in gaps


def test_doctor_says_whether_the_clients_sandbox_is_on(box):
    box.install()
    assert "off, so a program may" in box.run("doctor").out
    box.write(".claude/settings.local.json", '{"sandbox": {"enabled": true}}')
    assert "on, so commands cannot" in box.run("doctor").out
