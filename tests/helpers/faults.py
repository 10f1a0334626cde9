"""Makes one thing fail inside the product. A prelude calls `install`, and a file says what is to fail and when.

It knows nothing of the product but its two entry points, so it works on earlier releases too. A *point* is the number
of a call of one of the product's functions, counted from the start of an event or a command.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import time

REAL_CLOCK = time.monotonic
REAL_START = subprocess.Popen.__init__
REAL_WAIT = subprocess.Popen.communicate
FILE_SIZE_LIMIT = resource.getrlimit(resource.RLIMIT_FSIZE)


def ring_alarm():
    """Let the nearest time limit run out, if there is one."""
    if signal.getitimer(signal.ITIMER_REAL)[0]:
        signal.raise_signal(signal.SIGALRM)


def stop_the_clock():
    time.monotonic = lambda: REAL_CLOCK() + 10_000


def slow_git():
    def communicate(process, *arguments):
        ring_alarm()
        return REAL_WAIT(process, *arguments)

    subprocess.Popen.communicate = communicate


def fail_git():
    failing = ["sh", "-c", "cat >/dev/null; echo 'fatal: made to fail' >&2; exit 128"]
    subprocess.Popen.__init__ = lambda process, _, **options: REAL_START(process, failing, **options)


def fill_disk():
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, FILE_SIZE_LIMIT[1]))


FAULTS = {
    "alarm": ring_alarm,
    "clock": stop_the_clock,
    "slow git": slow_git,
    "failing git": fail_git,
    "full disk": fill_disk,
    "kill": lambda: os._exit(9),
}


def mend():
    sys.setprofile(None)
    time.monotonic = REAL_CLOCK
    subprocess.Popen.__init__ = REAL_START
    subprocess.Popen.communicate = REAL_WAIT
    resource.setrlimit(resource.RLIMIT_FSIZE, FILE_SIZE_LIMIT)


def install(hooks, order_path):
    """Before each event or command, read the order: a fault with its point, or a file in which to count points."""

    def wrap(entry):
        def entered(*arguments):
            mend()
            with open(order_path, encoding="utf-8") as file:
                order = json.load(file)
            if order.get("is_once"):  # Whoever stands in is spared.
                with open(order_path, "w", encoding="utf-8") as file:
                    file.write("{}")
            points = watch(hooks, order.get("fault"), order.get("point")) if order else [0]
            result = entry(*arguments)
            if "count" in order:
                with open(order["count"], "a", encoding="utf-8") as file:
                    print(points[0], file=file)
            return result

        return entered

    hooks.dispatch = wrap(hooks.dispatch)
    hooks.run_command = wrap(hooks.run_command)
    hooks.start_finisher = lambda *_: None  # The promise must hold even if that comes too late.


def watch(hooks, fault, point):
    points = [0]

    def count(frame, event, _):
        # An exception in a generator that is only being closed would be lost.
        if event == "call" and frame.f_globals is vars(hooks) and not frame.f_code.co_flags & 0x20:
            points[0] += 1
            if points[0] == point:
                sys.setprofile(None)
                FAULTS[fault]()

    sys.setprofile(count)
    return points
