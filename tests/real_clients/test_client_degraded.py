"""What still works in an older client, and under an organisation's guard."""

import client as real_client
import pytest
from client import Client, bash, edit, read, write

pytestmark = pytest.mark.long

GUARDED = ["--managed-settings", '{"permissions": {"deny": ["WebFetch"]}}']


@pytest.mark.parametrize("version, flags, cause", [("2.1.287", [], "too old"), (None, GUARDED, "managed settings")])
def test_the_five_parts_work_and_doctor_says_what_is_off(box, client, version, flags, cause):
    client = Client(box, real_client.install(version)) if version else client
    flags = [*flags, "--permission-mode", "default"]
    box.configure(budget={"mode": "enforce"})
    box.run("doc", "new", "chat.md")
    box.commit({"tabs": "if a:\n\tb()\n", "gone": "x\n"})
    box.write("chat.md", box.read("chat.md") + "Why is it blue?\n")
    before = box.tree()
    tabs = box.project / "tabs"
    steps = [read(tabs), edit(tabs, "    b()", "    c()"), bash("rm gone"), write(box.project / "big", "x\n" * 900)]
    model = client.play(*steps, flags=flags, expect_hook_errors=True)
    assert model.after(0).count("the user changed chat.md") == 1 and "in the red" in model.after(4)
    assert box.read(tabs) == "if a:\n\tc()\n" and len(box.log()) == 2
    line = next(line for line in box.run("doctor").out.split("\n") if " client " in line)
    assert cause in line and ("notice" in line) == (not version)
    assert "Restored 2 files" in client.play(prompt="/rollback --yes", flags=flags).result()
    assert box.tree() == before
