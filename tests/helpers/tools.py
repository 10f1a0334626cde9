"""Programs that only some tests need. `.ci/run` installs them all."""

import os
import shutil

import pytest


def unavailable(reason):
    """Skip the test. In CI it fails, so that it cannot go unnoticed."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))


def program(name):
    """Return the program that TEST_<NAME> names, or else the one on the PATH."""
    variable = "TEST_" + name.upper().replace(".", "")
    return shutil.which(os.environ.get(variable, name)) or unavailable(f"there is no {name}; {variable} may name one")
