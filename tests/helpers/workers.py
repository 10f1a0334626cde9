"""A pytest plugin: `--workers N` runs the tests in N forked processes, and reports them as one run.

Each worker takes the next test that nobody has taken, and sends the outcome to the first process, which alone
prints. So `-x`, `--lf`, `--durations` and the exit status mean what they always do.
"""

import multiprocessing
import multiprocessing.connection
import os
import warnings

import pytest
from _pytest.runner import runtestprotocol


def pytest_addoption(parser):
    parser.addoption("--workers", type=int, default=1, metavar="N", help="run N tests at a time; 0 suits the cores")


def count_cores():
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    option = session.config.option
    count = min(option.workers or count_cores() + 1, len(session.items))  # Tests spend a part of their time waiting.
    needs_terminal = option.usepdb or option.trace or option.capture == "no"
    if count < 2 or needs_terminal or option.collectonly or session.testsfailed:
        return None  # pytest's own loop takes over.
    run_in_workers(session, count)
    return True


def run_in_workers(session, count):
    session.config._tmp_path_factory.getbasetemp()  # Made before the fork, so that the workers share it.
    context = multiprocessing.get_context("fork")
    taken = context.Value("i", 0)
    processes = {}
    try:
        for _ in range(count):
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(target=Worker(session, taken, sender).work)
            process.start()
            sender.close()
            processes[receiver] = process
        report_all(session, processes, taken)
    finally:
        for process in processes.values():
            process.terminate()
            process.join()


def report_all(session, processes, taken):
    """Report what the workers send, until they have all ended."""
    unreported = {item.nodeid for item in session.items}
    receivers = list(processes)
    while receivers:
        for receiver in multiprocessing.connection.wait(receivers):
            try:
                outcome = receiver.recv()
            except EOFError:
                receivers.remove(receiver)
                processes[receiver].join()
            else:
                unreported.discard(report_one(session.config, *outcome))
        if session.shouldfail or session.shouldstop:
            taken.value = len(session.items)  # The tests that are under way still finish, and clean up.
    if session.shouldfail:
        raise session.Failed(session.shouldfail)
    if session.shouldstop:
        raise session.Interrupted(session.shouldstop)
    if unreported:
        raise session.Interrupted(f"a worker died, and there is no result for {sorted(unreported)[:5]}")


def report_one(config, serialized, caught):
    """Pass one test's reports and warnings to pytest, and return the test's id."""
    hook = config.hook
    reports = [hook.pytest_report_from_serializable(config=config, data=data) for data in serialized]
    nodeid, location = reports[0].nodeid, reports[0].location
    hook.pytest_runtest_logstart(nodeid=nodeid, location=location)
    for report in reports:
        hook.pytest_runtest_logreport(report=report)
    hook.pytest_runtest_logfinish(nodeid=nodeid, location=location)
    for warning in caught:
        arguments = {"warning_message": warning, "when": "runtest", "nodeid": nodeid, "location": None}
        hook.pytest_warning_recorded.call_historic(kwargs=arguments)
    return nodeid


class Worker:
    """The loop of a forked process, and the plugin that holds back what it would have printed."""

    def __init__(self, session, taken, sender):
        self.session, self.taken, self.sender = session, taken, sender
        self.reports, self.caught = [], []

    def work(self):
        config = self.session.config
        capture = config.pluginmanager.getplugin("capturemanager")
        capture.stop_global_capturing()  # The files that it captured into are shared with the other processes.
        capture.start_global_capturing()
        config.pluginmanager.register(self)
        while item := self.take():
            self.reports, self.caught = [], []
            # The next test is not known yet. Naming the session keeps the session's fixtures, and only those.
            config.hook.pytest_runtest_protocol(item=item, nextitem=self.session)
            serialized = [config.hook.pytest_report_to_serializable(config=config, report=r) for r in self.reports]
            self.sender.send((serialized, self.caught))

    def take(self):
        with self.taken.get_lock():
            index = self.taken.value
            self.taken.value += 1
        return self.session.items[index] if index < len(self.session.items) else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        self.reports = runtestprotocol(item, log=False, nextitem=nextitem)
        return True

    def pytest_warning_recorded(self, warning_message):
        given = warning_message
        self.caught.append(warnings.WarningMessage(str(given.message), given.category, given.filename, given.lineno))
