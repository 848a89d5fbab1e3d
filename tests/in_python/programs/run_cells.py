"""Runs cells in a real IPython kernel, started as Jupyter starts one.

It reads a JSON list of cells on stdin, and prints for each its text output and its HTML.
"""

import json
import sys

from jupyter_client.manager import run_kernel


def run(client, cell):
    output = {"text": "", "html": ""}

    def hear(message):
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            output["text"] += content["text"]
        elif kind == "error":
            output["text"] += f"{content['ename']}: {content['evalue']}\n"
        elif kind in ("display_data", "execute_result"):
            output["text"] += content["data"]["text/plain"] + "\n"
            output["html"] += content["data"].get("text/html", "")

    client.execute_interactive(cell, output_hook=hear, timeout=120, stop_on_error=False)
    return output


with run_kernel() as kernel:
    print(json.dumps([run(kernel, cell) for cell in json.load(sys.stdin)]))
