import functools
import json
import os
import shutil
import subprocess
import sys

import pytest
from sandbox import ROOT

pytestmark = pytest.mark.packaging
REAL_ENVIRONMENT = dict(os.environ)  # For pip alone, which needs to find its index.


def pip(venv, *arguments):
    argv = [venv / "bin/python", "-m", "pip", "--quiet", "--disable-pip-version-check", *arguments]
    subprocess.run(argv, env=REAL_ENVIRONMENT, check=True)


def send_to_the_registered_command(box, *event, **fields):
    box.spawn(["sh", "-c", box.registered()], json.dumps(box.payload(*event, **fields)))


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.long
def test_the_package_works_outside_the_checkout(box, source):
    for name in ("agentdoc_hooks.py", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, box.project)
    box.commit()
    venv = box.root / "venv"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    if source == "wheel":
        pip(venv, "wheel", "--wheel-dir", box.root / "dist", box.project)
        pip(venv, "install", "--no-index", *(box.root / "dist").iterdir())
    else:
        pip(venv, "install", f"git+file://{box.project}")
    done = box.spawn([venv / "bin/agentdoc-hooks", "install"], cwd=box.root / "tmp")
    assert done.returncode == 0 and "sample edit went through" in done.out, done.err
    assert str(venv) not in box.registered()
    box.send = functools.partial(send_to_the_registered_command, box)
    before = box.picture()
    box.prompt()
    box.tool_bash("rm README.md; git commit -qam wreck")
    assert box.picture() != before
    assert box.spawn([venv / "bin/agentdoc-hooks", "restore", "--yes"]).returncode == 0
    assert box.picture() == before
