"""The files that make this repository a plugin marketplace. Run this to write them again from the module."""

import json
import sys

from sandbox import ROOT

sys.path.insert(0, str(ROOT))

import agentdoc_hooks as hooks

SCRIPT = f".claude-plugin/{hooks.SCRIPT_NAME}"
# A module that was copied by hand has no launcher. Importing it has Python keep its bytecode all the same.
IMPORTER = "import sys; sys.path.append(sys.argv[1]); import agentdoc_hooks; agentdoc_hooks.main(['hook'])"
BY_HAND = f'python3 -I -S -X utf8 -c "{IMPORTER}" "${{CLAUDE_CONFIG_DIR:-$HOME/.claude}}/hooks"{hooks.SCRIPT_ENDING}'


def as_file(value):
    return (json.dumps(value, indent=2) + "\n").encode()


def expected_files():
    plugins = hooks.bridge_files(hooks.bridge_script(SCRIPT))
    manifest = json.loads(plugins["agentdoc/.claude-plugin/plugin.json"])
    entries = hooks.hook_entries(f'/bin/sh "$CLAUDE_PLUGIN_ROOT/{SCRIPT}" hook{hooks.SCRIPT_ENDING}')
    listed = [
        {"name": "agentdoc", "source": "./", "description": manifest["description"]},
        {"name": "agentdoc-approval", "source": "./.claude-plugin/agentdoc-approval"},
    ]
    manifest.update(hooks="./.claude-plugin/hooks.json", dependencies=["agentdoc-approval"])
    files = {
        "marketplace.json": as_file({"name": "agentdoc", "owner": {"name": "agentdoc_hooks"}, "plugins": listed}),
        "plugin.json": as_file(manifest),
        "hooks.json": as_file({"modules": ["./bridge.js"], "hooks": entries}),
        hooks.SCRIPT_NAME: hooks.launcher("../agentdoc_hooks.py"),
        "bridge.js": plugins["agentdoc/hooks/bridge.js"],
        **{name: data for name, data in plugins.items() if name.startswith("agentdoc-approval/")},
    }
    return {ROOT / ".claude-plugin" / name: data for name, data in files.items()}


if __name__ == "__main__":
    for path, data in expected_files().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    example = {"hooks": hooks.hook_entries(BY_HAND)}
    (ROOT / "settings.example.json").write_bytes(as_file(example))
