"""Runs an image's ENTRYPOINT as Harbor's Docker provider does."""

import asyncio
from contextlib import suppress

from e2b import AsyncSandbox, CommandExitException

from .builds import Template

TOOLS = "/.coppice/bin"
# That provider replaces the image's CMD with this.
COMMAND = ["sh", "-c", "sleep infinity"]
HEALTHCHECK_SECONDS = 0.5
# An entrypoint has done its work when it runs COMMAND. One that never does gets ten seconds.
WAIT = """
    for _ in {1..100}; do
        kill -0 $0 || exit
        for process in /proc/[0-9]*; do
            mapfile -d '' words <$process/cmdline && [ "${words[*]}" = 'sleep infinity' ] && exit
        done
        sleep 0.1
    done
"""


async def start(sandbox: AsyncSandbox, template: Template) -> None:
    """Returns when the entrypoint has prepared the sandbox, and the image's HEALTHCHECK passes."""

    async def succeeds(argv: list[str], user: str, envs: dict[str, str] | None = None) -> bool:
        # The SDK wants a shell and one word for it, and `env` runs any program that follows it.
        *shell, last = f"{TOOLS}/env", *argv
        with suppress(CommandExitException):
            await sandbox.commands.run(
                last, shell=shell, user=user, cwd=template.workdir, envs=envs, timeout=0
            )
            return True
        return False

    *program, last = *template.entrypoint, *COMMAND
    handle = await sandbox.commands.run(
        last, shell=program, background=True, user=template.user, cwd=template.workdir, timeout=0
    )

    async def ready() -> None:
        wait = [f"{TOOLS}/bash", "-c", WAIT, str(handle.pid)]
        if not await succeeds(wait, "root", {"PATH": TOOLS}):
            await asyncio.wait([ended])
        # The trial's own time limit bounds this.
        while template.healthcheck and not await succeeds(template.healthcheck, template.user):
            await asyncio.sleep(HEALTHCHECK_SECONDS)

    ended, waiting = asyncio.create_task(handle.wait()), asyncio.create_task(ready())
    try:
        await asyncio.wait([ended, waiting], return_when=asyncio.FIRST_COMPLETED)
        if ended.done():
            # A container ends with its entrypoint, and the trial then fails instead of scoring 0.
            try:
                status = ended.result().exit_code
            except CommandExitException as failure:
                status = failure.exit_code
            said = f"{handle.stdout}{handle.stderr}"[-2000:]
            raise RuntimeError(f"The image's ENTRYPOINT exited with {status}: {said}")
        waiting.result()
    finally:
        ended.cancel()
        waiting.cancel()
        await handle.disconnect()
