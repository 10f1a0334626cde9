"""`doctor --trial` passes on a sound product, fails on a broken one, and leaves no trace."""

import json

import pytest
from sandbox import MODULE

# For each way of breaking the product, the accident that must then fail.
BREAKAGES = {
    "overwritten": "Blobs.load = lambda self, key, load=Blobs.load: load(self, key) and load(self, key).upper()",
    "outside folder": "find_at_stake = lambda hook, _, find=find_named: find(hook, None, 0)",
    "secret": "is_secret = is_secret_path = lambda *_, **__: False",
    ".git": "hold_for_turn = lambda *_: None",
    "open database": "is_in_use = lambda _: False",
}


def trial(box, **options):
    checks = json.loads(box.run("doctor", "--trial", "--json", **options).out)["checks"]
    return {check["name"]: check for check in checks}


def test_every_accident_comes_back_and_nothing_of_the_persons_is_touched(box):
    box.commit({"a": "one\n"})
    box.install()
    before = box.picture(box.root)
    checks = trial(box)
    assert len(checks) == 10 and not any(check["warning"] or not check["ok"] for check in checks.values())
    assert box.picture(box.root) == before


def test_it_needs_an_install(box):
    assert "install" in box.run("doctor", "--trial", status=3).err


@pytest.mark.parametrize(
    "accident", [pytest.param(name, marks=[pytest.mark.long] * (name != ".git")) for name in BREAKAGES]
)
def test_it_fails_where_the_product_is_broken_and_names_no_private_path(box, accident):
    box.install()
    module = box.claude / "hooks" / MODULE.name
    module.write_text(f"{module.read_text()}\n{BREAKAGES[accident]}\n")
    checks = trial(box, status=1)
    assert not checks[accident]["ok"] and checks["worker"]["ok"]
    assert str(box.root) not in json.dumps(checks) and list((box.root / "tmp").iterdir()) == []
