"""A command does what it would have done without the hooks."""

import os
import random

import pytest
from limits import MB
from sandbox import LONG

SMALL_LIMITS = "hooks.MAX_COPY_BYTES = 6 * 2**20\nhooks.MAX_FOUND_IN_A_HOOK = 40\n"


@pytest.fixture(autouse=True)
def project(box):
    box.prelude = SMALL_LIMITS
    box.commit({"a.py": "a\n", ".gitignore": "*.bin\n*.log\nnode_modules/\n.gocache/\n.build/\n"})


def linked(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.stat().st_nlink > 1]


@pytest.mark.parametrize("test", ["-cnewer mark", "-links +1", "-anewer mark"])
def test_find_sees_no_trace_of_a_hold(box, test):
    backup = box.write("../backups/only", "the only copy\n")
    box.prompt()
    box.write("mark", "")
    box.tool_bash(f"find ../backups -type f {test} -delete")
    assert backup.exists()


def test_it_asks_before_it_keeps_space_that_the_command_may_need(box):
    box.write("model.bin", os.urandom(7 * MB))
    box.prompt()
    box.prelude += "hooks.free_bytes = lambda _: 2**20\n"
    asked = box.begin("Bash", {"command": "rm model.bin && ./download-again"}).reply["permissionDecisionReason"]
    assert "model.bin" in asked and "space" in asked
    assert (box.project / "model.bin").stat().st_nlink == 1
    assert "permissionDecision" not in box.tool_bash("rm model.bin").reply


@pytest.mark.parametrize("target", ["app-1.log", "../app-1.log"])
def test_no_link_stays_on_a_file_that_has_moved(box, target):
    log = box.write("app.log", data := os.urandom(7 * MB))
    box.prompt()
    box.tool_script(f"mv app.log {target}; touch app.log", command='mv app.log "$(./name)"; touch app.log')
    assert (box.project / target).stat().st_nlink == 1
    box.restore()
    assert log.read_bytes() == data


def test_a_search_stays_out_of_regenerable_folders(box):
    box.fill({f"node_modules/p{number}/x.pyc": "x" for number in range(100)})
    box.prompt()
    assert "permissionDecision" not in box.tool_bash("find . -name '*.pyc' -delete").reply


def test_removing_a_symlink_destroys_only_the_link(box):
    box.configure(record={"secrets": ["vault.bin"]})
    (box.project / "link").symlink_to(box.write("../vault.bin", os.urandom(7 * MB)))
    box.prompt()
    assert "permissionDecision" not in box.tool_bash("rm link").reply
    box.restore()
    assert (box.project / "link").is_symlink()


@pytest.mark.parametrize("name", [".gocache", ".build"])
def test_a_deleted_cache_is_not_kept(box, name):
    box.write(f"{name}/x/object", data := os.urandom(MB))
    box.prompt()
    box.tool_bash(f"rm -rf {name}")
    assert data not in box.stored()


FILES = ["a.txt", "b.log", ".hidden", "sub/c.txt", "sub/d e.log", "sub/deep/f.txt", "other/g.txt"]
COMMANDS = [
    "rm -f {file}",
    "rm -rf {folder}",
    "rm -f {folder}/*.txt",
    "cd missing 2>/dev/null; rm -rf {folder}",
    "find {folder} -name '*.log' -delete",
    "find {folder} -type f -print0 | xargs -0 rm -f",
    "find {folder} -type f -links +1 -delete",
    "find {folder} -type f -cnewer {mark} -delete",
    "mv {file} {other}",
    "mv {file} {new} && gzip -n {new}",
    "gzip -nf {file}",
    "cp {file} {other}",
    "cp -r {folder}/. {another}",
    "echo new > {file}",
    "truncate -s 1 {file}",
    "sed -i s/text/other/ {file}",
    "ln -sf {file} {other}",
    "tar --remove-files -cf /dev/stdout {folder} | wc -c",
    """python3 -c "import shutil; shutil.rmtree('{folder}')\"""",
    "echo 'rm -rf {folder}' > {new}; sh {new}",
]


def random_command(chance, number):
    top = chance.choice([".", "../outside"])
    file, other = (f"'{top}/{name}'" for name in chance.sample(FILES, 2))
    # Neither lies within the other: what `cp -r` leaves of a copy into itself depends on the order of inodes.
    apart = [chance.choice(["sub", "sub/deep"]), "other"]
    folder, another = (f"{top}/{name}" for name in chance.sample(apart, 2))
    names = {"file": file, "other": other, "folder": folder, "another": another, "new": f"{top}/new{number}"}
    return chance.choice(COMMANDS).format(**names, mark="../mark")


@pytest.mark.parametrize("seed", range(60 if LONG else 6))
def test_generated_commands_leave_the_same_files_and_all_that_they_destroy_comes_back(box, seed):
    chance = random.Random(seed)
    plain = box.root / "plain"
    tops = [top / name for top in (box.root, plain) for name in ("project", "outside")]
    box.fill({top / name: f"text of {name}\n" for top in tops for name in FILES})
    box.fill({plain / "project" / name: box.read(name) for name in ("a.py", ".gitignore")})
    before = [box.picture(top) for top in tops[:2]]
    box.prompt()
    commands = [random_command(chance, number) for number in range(5)]
    for command in commands:
        box.fill({box.root / "mark": command, plain / "mark": command})
        box.spawn(["bash", "-c", command], cwd=plain / "project")
        assert "permissionDecision" not in box.tool_bash(command).reply, commands
        assert [box.picture(top) for top in tops[:2]] == [box.picture(top) for top in tops[2:]], commands
    box.send("SessionEnd")
    assert linked(box.project) + linked(box.root / "outside") == []
    box.run("restore", "--yes", "--include-uncertain", status=None)
    for top, picture in zip(tops, before):
        assert picture.items() <= box.picture(top).items(), commands
