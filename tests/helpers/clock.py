"""A clock that moves only when a test says so, for the product's rules on who made a change.

Files get their times from the kernel, so the clock cannot be set. Instead, a test notes each pause that it stands for,
and the time between two real moments is the sum of the pauses between them.
"""

import time

FILE_CLOCK_LAG = 0.025
# In place of the product's function of that name.
SECONDS_BETWEEN = """
def seconds_between(start, end):
    with open({path!r}, encoding="ascii") as pauses:
        return sum(float(seconds) for moment, seconds in map(str.split, pauses) if start < float(moment) < end)
"""


def wait(path, seconds):
    time.sleep(FILE_CLOCK_LAG)
    with path.open("a") as pauses:
        pauses.write(f"{time.time()} {seconds}\n")
    time.sleep(FILE_CLOCK_LAG)
