"""Earlier releases of the product, taken from this repository's history."""

import contextlib

import pytest
from sandbox import released_source

RELEASES = {"0.1.0": "b49ac23", "0.2.0": "969baf3", "0.3.0": "8981b0f"}


@contextlib.contextmanager
def release(box, version):
    """Have a sandbox run an earlier release while the block runs."""
    source = released_source(RELEASES[version])
    if not source:
        pytest.skip(f"this checkout lacks the commit {RELEASES[version]}")
    module = box.root.with_name(version) / "agentdoc_hooks.py"
    if not module.exists():
        box.write(module, source)
    box.source, box.may_fork = module.parent, False
    try:
        yield
    finally:
        del box.source, box.may_fork
