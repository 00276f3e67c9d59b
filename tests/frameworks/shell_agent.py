"""A harness for verifiers whose agent runs in the sandbox, and needs only Python there."""

import verifiers.v1 as vf

__all__ = ["ShellHarness"]

# It runs what the model answers, until the model says `done`.
AGENT = """
import json, os, subprocess, sys, urllib.request
messages = [{"role": "user", "content": sys.argv[2]}]
headers = {"Authorization": "Bearer " + os.environ["SECRET"], "Content-Type": "application/json"}
while True:
    body = json.dumps({"model": "scripted", "messages": messages}).encode()
    request = urllib.request.Request(sys.argv[1] + "/chat/completions", body, headers)
    reply = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
    if reply == "done":
        break
    messages += [{"role": "assistant", "content": reply}]
    messages += [{"role": "user", "content": subprocess.getoutput(reply)}]
"""


class ShellHarness(vf.Harness[vf.HarnessConfig]):
    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data, **_):
        argv = ["python3", "-c", AGENT, endpoint, data.prompt]
        return await runtime.run_program(argv, {"SECRET": secret})
