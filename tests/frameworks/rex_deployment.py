"""Works in a Docker deployment of SWE-ReX, and records what it saw. Argument: the image."""

import asyncio
import json
import sys
from pathlib import Path

from swerex.deployment.docker import DockerDeployment
from swerex.runtime import abstract as rex


async def main(image: str) -> None:
    deployment = DockerDeployment(image=image, startup_timeout=300)
    await deployment.start()
    try:
        runtime = deployment.runtime
        await runtime.write_file(rex.WriteFileRequest(path="/task/factor", content="6"))
        await runtime.create_session(rex.CreateBashSessionRequest(startup_timeout=60))
        for line in ("cd /task; other=7", "echo $(($(cat factor) * other)) | tee answer"):
            printed = await runtime.run_in_session(rex.BashAction(command=line, timeout=60))
        failure = await runtime.execute(rex.Command(command="exit 3", shell=True))
        answer = await runtime.read_file(rex.ReadFileRequest(path="/task/answer"))
    finally:
        await deployment.stop()
    seen = {"printed": printed.output.strip(), "status": failure.exit_code, "file": answer.content}
    Path("outcome.json").write_text(json.dumps(seen))


asyncio.run(main(sys.argv[1]))
