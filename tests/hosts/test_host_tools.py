"""A vendored copy among the project's own tools, which come from PyPI and npm."""

import json
import shutil
import subprocess
import sys

import pytest
from test_docs import snippet

pytestmark = pytest.mark.packaging
VENDORED = ".claude/hooks/agentdoc_hooks.py"


@pytest.fixture(scope="module")
def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "-q", "ruff", "black", "flake8", "mypy", "pre-commit"], check=True)
    return folder / "bin"


@pytest.mark.long
def test_linters_pass_it_over_and_the_pre_commit_framework_shows_a_warning(box, tools):
    box.run("install", "--project")
    ruff = '[tool.ruff]\nline-length = 70\n[tool.ruff.lint]\nselect = ["ALL"]\n'
    box.commit({"pyproject.toml": ruff, ".pre-commit-config.yaml": snippet("repo: local")})
    for tool, *arguments in map(str.split, ["ruff check", "ruff format --check", "black --check", "flake8"]):
        done = box.spawn([tools / tool, *arguments, VENDORED])
        assert done.returncode == 0, done.out[:2000] + done.err
    assert box.spawn([tools / "mypy", "--strict", "--disallow-any-expr", VENDORED]).returncode == 0
    box.git("checkout", "-qb", "work")
    box.write("big", "x\n" * 500)
    box.git("add", "big")
    done = box.spawn([tools / "pre-commit", "run"])
    assert done.returncode == 0 and "YELLOW" in done.out


@pytest.mark.skipif(not shutil.which("npm"), reason="husky comes from npm")
@pytest.mark.parametrize("existing", [None, "true\n"])
@pytest.mark.long
def test_the_gate_outlives_huskys_prepare(box, tmp_path, existing):
    subprocess.run(["npm", "install", "--silent", "--ignore-scripts", "--prefix", tmp_path, "husky@9"], check=True)
    prepare = [shutil.which("node"), tmp_path / "node_modules/husky/bin.js"]
    box.commit({".husky/pre-commit": existing} if existing else {})
    box.spawn(prepare)
    box.run("install", "--project", "--pre-commit")
    box.spawn(prepare)
    box.commit()
    box.git("checkout", "-qb", "work")
    box.write("big", "x\n" * 900)
    with pytest.raises(AssertionError, match="RED"):
        box.commit()
    checks = json.loads(box.run("doctor", "--json", status=None).out)["checks"]
    where = f"in {box.project}/.husky/pre-commit"
    assert {"name": "commit gate", "ok": True, "detail": where, "warning": False} in checks
    box.run("uninstall", "--project")
    assert (box.read(".husky/pre-commit") if (box.project / ".husky/pre-commit").exists() else None) == existing
