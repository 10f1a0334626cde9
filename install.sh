#!/bin/sh
# Finds a Python of 3.9 or later and runs `agentdoc_hooks.py install` with it. Flags are passed on.
module=$(dirname -- "$0")/agentdoc_hooks.py

for python in python3 python python3.13 python3.12 python3.11 python3.10 python3.9 /usr/bin/python3; do
    if "$python" -I -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; then
        exec "$python" -I -- "$module" install "$@"
    fi
done
echo "agentdoc: found no Python 3.9 or later on PATH; install one and run this again" >&2
exit 3
