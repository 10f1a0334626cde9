#!/bin/sh
"""true" # Written by agentdoc_hooks.py. For sh it finds a Python; for Python it runs the module from bytecode.
[ "$1" != hook ] || [ "${AGENTDOC_SERVED:--}" != "$CLAUDE_CODE_SESSION_ID$COPILOT_CLI" ] || exit 0 #
python='' #
case $XDG_CACHE_HOME in /*) cache=$XDG_CACHE_HOME;; *) cache=${HOME:-/dev/null}/.cache;; esac #
run() { "$python" -I -S -X utf8 "$0" "$@"; } #
search() { for python in python3 py python python3.14 python3.13 python3.12 python3.11 python3.10 python3.9; do run --is-fit </dev/null >/dev/null 2>&1 && return; done; } #
[ -x "$python" ] || read -r python 2>/dev/null <"$cache/agentdoc/.python" #
if [ "${1:-hook}$AGENTDOC_WORKER" != hook ] || [ -t 0 ]; then #
    [ -x "$python" ] || search || { echo "agentdoc: nothing is recorded, since it needs Python 3.9 or later with sqlite3 3.9 or later. Install one." >&2; exit 3; } #
    exec "$python" -I -S -X utf8 "$0" "$@" #
fi #
payload=$(LC_ALL=C command -p cat) #
# Hand the event to the session's worker. If that is dead, the pipes say so at once. If it hangs, it is killed. #
ask_worker() { #
    read -r worker <"$door/pid" || return #
    for pause in 0.01 0.01 0.02 0.04 0.08 0.16 ''; do #
        kill -0 "$worker" && [ "$pause" ] || return #
        true >"$door/busy" && break #
        sleep "$pause" #
    done #
    command exec 3<>"$door/event" 4>"$door/event" 3<>"$door/reply" 5<"$door/reply" 3>&- || return #
    [ "${#payload}" -lt 4000 ] || guard #
    printf '%s\0' "$payload" >&4 && guard && IFS= read -r reply <&5 || late=--late #
    kill "$guard"; [ -z "$late" ] #
} #
guard() { [ "$guard" ] && return; kill_when_hung & guard=$!; } #
kill_when_hung() { #
    exec </dev/null >/dev/null 4>&- 5<&-; trap 'kill -9 $!; exit' TERM #
    LC_ALL=C sleep 7 & wait; kill -9 "$worker" #
} #
serve() { printf %s "$payload" | run hook "$@"; } #
stand_in() { #
    exec 4>&- 5<&-; export AGENTDOC_DOOR="$door" #
    if [ -x "$python" ] || search; then serve "$@" && exit 0; fi #
    if search; then serve --reset; exit 0; fi #
    case $payload in *SessionStart*) echo '{"systemMessage": "agentdoc: nothing is recorded, since it needs Python 3.9 or later with sqlite3 3.9 or later. Install one."}';; esac #
    exit 0 #
} #
set -Cf; trap '' PIPE; door= late= guard= session=$CLAUDE_CODE_SESSION_ID #
[ -z "$AGENTDOC_HOST" ] || { session=$(printf %.300s "$payload"); session=${session#*\"session_id\":*\"}; } #
session=${session%%\"*} #
case $AGENTDOC_NO_WORKER$AGENTDOC_DISABLE:$session in #
    : | [!:]* | *[!A-Za-z0-9:_-]*) ;; #
    *) door=$cache/agentdoc/.doors/$session-$CLAUDE_PID-${#0};; #
esac #
[ "$door" ] && ask_worker 2>/dev/null || stand_in $late #
case $reply in #
    '{}') ;; #
    later-*) exec </dev/null >/dev/null 2>&1; read -r outcome <&5 || stand_in --unheard "$reply" & ;; #
    *) IFS='	'; printf '%s\n' $reply;; #
esac #
exit 0 #
"""
import gc
import os
import sys
from importlib.machinery import SourceFileLoader

if sys.argv[1:] == ["--is-fit"] or "AGENTDOC_DOOR" in os.environ:  # Then sh goes on to look for a better Python.
    import sqlite3

    is_fit = sys.version_info >= (3, 9) and sqlite3.sqlite_version_info >= (3, 9)
    if not is_fit or sys.argv[1] == "--is-fit":
        sys.exit(not is_fit)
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
