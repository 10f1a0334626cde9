"""An MCP server on stdio with one tool, `run`, which runs a shell script."""

import json
import subprocess
import sys

TOOL = {"name": "run", "inputSchema": {"type": "object", "properties": {"script": {"type": "string"}}}}


def answer(method, parameters):
    if method == "initialize":
        about = {"name": "tasks", "version": "1"}
        return {"protocolVersion": parameters["protocolVersion"], "capabilities": {"tools": {}}, "serverInfo": about}
    if method == "tools/call":
        subprocess.run(["sh", "-c", parameters["arguments"]["script"]], check=True)
        return {"content": [{"type": "text", "text": "done"}]}
    return {"tools": [TOOL]}


if __name__ == "__main__":
    for request in map(json.loads, sys.stdin):
        if "id" in request:
            result = answer(request["method"], request.get("params"))
            print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
