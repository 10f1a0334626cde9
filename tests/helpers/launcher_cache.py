"""Unhurried bytecode for the copies that a launcher runs, which can take no prelude.

The launcher uses whatever bytecode has its module's time and size. So the installed files stay as the installer wrote
them, and no test waits for the module to be compiled.
"""

import functools
import importlib.util
import marshal
import re
import struct
import sys

from sandbox import MODULE

import agentdoc_hooks as hooks


def source_with(limits, has_real_clock):
    source = MODULE.read_text(encoding="utf-8")
    if not has_real_clock:
        source += "\nseconds_between = lambda start, end: 0\n"
    for name, seconds in limits.items():
        source, count = re.subn(rf"(?m)^{name} = [\d.]+", f"{name} = {seconds}", source)
        assert count == 1, name
    return source


@functools.cache
def compiled(has_real_clock, extra, **limits):
    return marshal.dumps(compile(source_with(limits, has_real_clock) + extra, MODULE, "exec", dont_inherit=True))


def provide(box, limits, has_real_clock, extra=""):
    """Give each unaltered copy of the module in a sandbox bytecode with other limits, and a clock that stands."""
    for module in box.root.rglob(MODULE.name):
        if module.read_bytes() not in map(hooks.own_source, (False, True)):
            continue
        name = f"{module.stem}.{sys.implementation.cache_tag}.pyc"
        path = box.cache / hooks.BYTECODE / module.parent.relative_to("/") / name
        status = module.stat()
        header = importlib.util.MAGIC_NUMBER + struct.pack("<3I", 0, int(status.st_mtime), status.st_size)
        hooks.write_private(str(path), header + compiled(has_real_clock, extra, **limits))
