"""One rollout of verifiers, with a scripted model. Arguments: the image, this host's address."""

import asyncio
import json
import sys

import verifiers.v1 as vf
from aiohttp import web
from verifiers.v1.interception.server import InterceptionServer, InterceptionServerConfig

IMAGE, ADDRESS = sys.argv[1:]
SCRIPT = ["echo 42 >answer", "getent hosts x.wild.test || echo closed", "done"]
heard = []


async def model(request):
    messages = (await request.json())["messages"]
    heard.append(messages[-1]["content"])
    message = {"role": "assistant", "content": SCRIPT[len(heard) - 1]}
    choice = {"index": 0, "message": message, "finish_reason": "stop"}
    answer = {"id": "a", "object": "chat.completion", "created": 0, "model": "scripted"}
    return web.json_response({**answer, "choices": [choice]})


class Answer(vf.Task[vf.TaskData]):
    @vf.reward
    async def is_right(self, runtime: vf.Runtime) -> float:
        return float(await runtime.read("answer") == b"42\n")


async def main():
    app = web.Application()
    app.router.add_post("/v1/chat/completions", model)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 9100).start()

    tunnel = {"type": "custom", "url": f"http://{ADDRESS}:9101", "port": 9101}
    config = vf.AgentConfig(
        model="scripted",
        client={"type": "eval", "base_url": "http://127.0.0.1:9100/v1", "api_key_var": "NONE"},
        harness={"id": "shell_agent"},
        runtime={"type": "e2b", "image": IMAGE, "cpu": 1, "memory": 0.5, "allow": []},
    )
    server = InterceptionServer(InterceptionServerConfig(tunnel=tunnel), requires_tunnel=True)
    async with server, vf.Agent(config, interception=server) as agent:
        trace = await agent.run(Answer(vf.TaskData(idx=0, prompt="Write 42 to `answer`.")))
    errors = [str(error) for error in trace.errors]
    print(json.dumps({"reward": trace.reward, "heard": heard[1:], "errors": errors}))


asyncio.run(main())
