"""The files that make this repository a plugin marketplace. Run this to write them again from the module."""

import json
import sys

from sandbox import ROOT

sys.path.insert(0, str(ROOT))

import agentdoc_hooks as hooks


def as_file(value):
    return (json.dumps(value, indent=2) + "\n").encode()


def expected_files():
    plugins = hooks.bridge_files(hooks.launcher('"$1/agentdoc_hooks.py"', for_bridge=True))
    manifest = json.loads(plugins["agentdoc/.claude-plugin/plugin.json"])
    entries = hooks.hook_entries(hooks.launcher('"$CLAUDE_PLUGIN_ROOT/agentdoc_hooks.py"'))
    listed = [
        {"name": "agentdoc", "source": "./", "description": manifest["description"]},
        {"name": "agentdoc-approval", "source": "./.claude-plugin/agentdoc-approval"},
    ]
    manifest.update(hooks="./.claude-plugin/hooks.json", dependencies=["agentdoc-approval"])
    files = {
        "marketplace.json": as_file({"name": "agentdoc", "owner": {"name": "agentdoc_hooks"}, "plugins": listed}),
        "plugin.json": as_file(manifest),
        "hooks.json": as_file({"modules": ["./bridge.js"], "hooks": entries}),
        "bridge.js": plugins["agentdoc/hooks/bridge.js"],
        **{name: data for name, data in plugins.items() if name.startswith("agentdoc-approval/")},
    }
    return {ROOT / ".claude-plugin" / name: data for name, data in files.items()}


if __name__ == "__main__":
    for path, data in expected_files().items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    example = {"hooks": hooks.hook_entries(hooks.launcher(hooks.USER_MODULE))}
    (ROOT / "settings.example.json").write_bytes(as_file(example))
