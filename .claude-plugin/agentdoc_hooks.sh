#!/bin/sh
"""true" # Written by agentdoc_hooks.py. For sh it finds a Python; for Python it runs the module from bytecode.
[ "$1" != hook ] || [ "${AGENTDOC_SERVED:--}" != "$CLAUDE_CODE_SESSION_ID$COPILOT_CLI" ] || exit 0 #
python='' #
case $XDG_CACHE_HOME in /*) cache=$XDG_CACHE_HOME;; *) cache=${HOME:-/dev/null}/.cache;; esac #
search() { for python in python3 py python; do "$python" -ISc "" </dev/null >/dev/null 2>&1 && return; done; } #
[ -x "$python" ] || read -r python 2>/dev/null <"$cache/agentdoc/.python" #
[ -x "$python" ] || search #
[ "${1:-hook}$AGENTDOC_WORKER" = hook ] || exec "$python" -I -S -X utf8 "$0" "$@" #
"$python" -I -S -X utf8 "$0" "$@" || { search && "$python" -I -S -X utf8 "$0" hook --reset; } #
exit 0 #
"""
import gc
import os
import sys
from importlib.machinery import SourceFileLoader

path = os.path.abspath(os.path.join(os.path.dirname(__file__), '../agentdoc_hooks.py'))
is_event = sys.argv[1:2] in ([], ["hook"]) and not os.isatty(0)
if not os.path.isfile(path):
    if is_event:
        sys.stdin.buffer.read()
    sys.exit(0 if is_event else f"agentdoc: {path} is missing")
if is_event:
    gc.disable()  # A process this short is quicker without, and without a tidy exit.
cache = os.environ.get("XDG_CACHE_HOME", "")
if not os.path.isabs(cache):
    cache = os.path.join(os.environ.get("HOME") or os.environ.get("USERPROFILE") or os.devnull, ".cache")
loader = SourceFileLoader("agentdoc_hooks", path)
usual = sys.pycache_prefix, os.umask(0o077)
sys.pycache_prefix = os.path.join(cache, "agentdoc", ".bytecode")
try:
    code = loader.get_code(loader.name)
except (EOFError, ImportError, TypeError, ValueError):  # The bytecode is damaged.
    from importlib.util import cache_from_source

    os.remove(cache_from_source(path))
    code = loader.get_code(loader.name)
sys.pycache_prefix = usual[0]
os.umask(usual[1])
module = {"__name__": loader.name, "__file__": path}
exec(code, module)
status = module["main"](sys.argv[1:])
(os._exit if is_event else sys.exit)(status)
