"""The repository as a plugin marketplace."""

import shutil

import client as real_client
import pytest
from client import Client, Model, bash, edit, read
from marketplace import expected_files
from sandbox import MODULE, ROOT


def test_its_files_are_in_step_with_the_module():
    found = {path: path.read_bytes() for path in (ROOT / ".claude-plugin").rglob("*") if path.is_file()}
    assert found == expected_files(), "run tests/helpers/marketplace.py"


def add_plugin(box, client, is_older):
    market = box.root / "the market"
    shutil.copytree(ROOT / ".claude-plugin", market / ".claude-plugin")
    shutil.copy(MODULE, market)
    with Model([]) as client.model:
        in_two_steps = [["marketplace", "add", market], ["install", "agentdoc"]]
        for words in in_two_steps if is_older else [["install", "agentdoc", "--marketplace", market]]:
            done = box.spawn([client.binary, "plugin", *words], env=client.env())
            assert done.returncode == 0, done.out + done.err
        client.model.shutdown()


@pytest.mark.parametrize("beside", ["nothing", "user", "vendored", "older client"])
@pytest.mark.long
def test_the_plugin_is_the_whole_set_up_and_everything_happens_once(box, client_binary, beside):
    client = Client(box, real_client.install("2.1.287") if beside == "older client" else client_binary)
    if beside in ("user", "vendored"):
        box.install(*["--project"] * (beside == "vendored"))
        client.trust_project()
    add_plugin(box, client, is_older=beside == "older client")
    box.run("doc", "new", "chat.md")
    box.commit({"tabs": "if a:\n\tb()\n"})
    box.write("chat.md", box.read("chat.md") + "Why is it blue?\n")
    tabs = box.project / "tabs"
    steps = [read(tabs), edit(tabs, "    b()", "    c()"), bash("echo b > b")]
    told = client.play(*steps, flags=["--permission-mode", "default"]).everything()
    assert told.count("the user changed chat.md") == told.count("applied at line") == 1 and len(box.log()) == 2
    report = box.run("doctor").out
    assert "agentdoc@agentdoc is enabled" in report and ("worker served" in report) == (beside != "older client")
    if beside != "older client":
        assert '"hearsApprovals": true' in box.sql("SELECT value FROM state WHERE key = 'ClientFacts'")[0][0]
    assert "Restored 2 files" in client.play(prompt="/rollback --yes").result()
    assert box.read(tabs) == "if a:\n\tb()\n" and not (box.project / "b").exists()
