"""The tests' own shortcuts do what the long way does."""

import json

import launcher_cache
import pytest
from sandbox import PYTHON

DESCRIBE = """
print(json.dumps([sys.argv, dict(os.environ), os.getcwd(), os.umask(0), sys.stdin.read(), hooks.MEASURE_SECONDS]))
print([os.path.exists(f"/dev/fd/{number}") for number in range(20)], sys.stdout.encoding, file=sys.stderr)
"""


@pytest.mark.parametrize("ending", ["", "sys.exit('no')", "sys.stdout.flush(); os.kill(os.getpid(), 9)"])
def test_a_fork_is_like_a_new_process(box, ending):
    def outcome():
        options = {"stdin": "é" * 200_000, "env": {"A": "é", "TMPDIR": None}, "cwd": box.home, "status": None}
        done = box.run("--version", prelude=DESCRIBE + ending, **options)
        return done.returncode, done.out, done.err

    forked = outcome()
    box.may_fork = False
    assert forked == outcome()


def test_a_fork_that_hangs_is_ended(box):
    box.timeout = 1
    with pytest.raises(OSError, match=r"did not end|timed out"):
        box.run(prelude="hooks.time.sleep(600)")
    del box.timeout
    box.run("--version")


def test_a_launcher_takes_the_limits_that_it_is_given(rough_box):
    box = rough_box
    box.install()
    launcher_cache.provide(box, {"HANDLER_SECONDS": 1e-6}, has_real_clock=True)
    launcher = f"{PYTHON} {box.claude}/hooks/agentdoc_hooks.sh hook"
    box.spawn(["sh", "-c", f"(sleep 1; cat) | {launcher}"], json.dumps(box.payload("SessionStart")))
    assert "gave up after 1e-06 s" in box.errors()
