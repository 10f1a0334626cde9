import contextlib
import os
import signal
import threading

import client as real_client
import odd_disk
import pytest
from sandbox import LONG
from steady import SteadySandbox
from tools import unavailable

TEST_SECONDS = 600
LONG_TEST_SECONDS = 1800


@pytest.fixture(scope="session")
def bytecode(tmp_path_factory):
    """The folder for the module's bytecode. All workers share it, which is safe because Python writes atomically."""
    folder = tmp_path_factory.getbasetemp() / "bytecode"
    folder.mkdir(exist_ok=True)
    return folder


@pytest.fixture(autouse=True)
def no_real_home(monkeypatch, tmp_path_factory):
    """Even a function that is called directly must not find the real user's files."""
    monkeypatch.setenv("HOME", str(tmp_path_factory.getbasetemp() / "unused-home"))
    for name in list(os.environ):
        if name.startswith(("XDG_", "CLAUDE", "AGENTDOC_", "ANTHROPIC_")):
            monkeypatch.delenv(name)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """No test may hang. The signal is not the alarm, which the product uses."""
    seconds = LONG_TEST_SECONDS if LONG else TEST_SECONDS
    signal.signal(signal.SIGUSR1, lambda *_: pytest.fail(f"it took longer than {seconds} s"))
    timer = threading.Timer(seconds, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1])
    timer.start()
    try:
        return (yield)
    finally:
        timer.cancel()


@pytest.fixture
def box(tmp_path, bytecode):
    """A sandbox. A fault that the product swallowed fails the test."""
    sandbox = SteadySandbox(tmp_path / "box", bytecode)
    yield sandbox
    assert sandbox.errors() == ""


@pytest.fixture
def rough_box(tmp_path, bytecode):
    """A sandbox in which faults are expected."""
    return SteadySandbox(tmp_path / "box", bytecode)


@pytest.fixture
def mount():
    """Turns an empty folder into a disk with a quirk. Where a mount is not allowed, the test is skipped."""
    with contextlib.ExitStack() as mounts:

        def mount(folder, quirk):
            try:
                mounts.enter_context(odd_disk.mounted(folder, quirk))
            except (odd_disk.Unavailable, FileNotFoundError) as reason:
                pytest.skip(str(reason))

        yield mount


@pytest.fixture(scope="session")
def client_binary():
    try:
        return real_client.install()
    except real_client.Unavailable as reason:
        return unavailable(reason)


@pytest.fixture
def client(box, client_binary):
    """The real client, in a sandbox where the hooks are installed."""
    box.install()
    return real_client.Client(box, client_binary)


@pytest.fixture
def start_agent(box):
    """Gives another agent's real client, with the hooks installed for it."""

    def start(kind, *install_flags):
        try:
            agent = kind(box)
        except real_client.Unavailable as reason:
            unavailable(reason)
        box.run("install", "--host", agent.name, *install_flags)
        return agent

    return start


def pytest_collection_modifyitems(items):
    for item in items:
        if "start_agent" in getattr(item, "fixturenames", ()):
            item.add_marker(pytest.mark.long)
        if {"client_binary", "start_agent"} & {*getattr(item, "fixturenames", ())}:
            item.add_marker(pytest.mark.client)
        if item.get_closest_marker("long") and not LONG:
            item.add_marker(pytest.mark.skip(reason="a long run; set AGENTDOC_LONG_TESTS=1"))
    # The longest go first, so that no worker is left with one of them while the others have finished.
    items.sort(key=lambda item: not (item.get_closest_marker("long") or item.path.name == "test_fuzz.py"))
