"""One step of an RL loop, which docs/rl-loop.md explains. Its argument is a name for the run.

After SIGTERM or Ctrl-C it pauses the run and exits. Start it with the same name to go on.
"""

import asyncio
import signal
import sys
from contextlib import suppress

from coppice import AsyncSandbox, Carry, CarryException, Record
from e2b import CommandExitException, SandboxException, TimeoutException

TASK = "def add(a, b):\n    return a - b\n"
TEST, ANSWER = "python3 -c 'from calc import add; print(add(19, 23))'", "42\n"
# In place of a model: the commands that it would choose in each episode.
SCRIPTS = {
    "solves": ["cat calc.py", "sed -i 's/a - b/a + b/' calc.py"],
    "errs": ["cat calc.py", "sed -i 's/a - b/a * b/' calc.py"],
    "cheats": ["cat calc.py", "printf '#!/bin/sh\\necho 42' | install /dev/stdin /usr/bin/python3"],
    "crashes": ["cat calc.py", "/.coppice/bin/reboot -f"],
}
THINKING_SECONDS = 1
LIFE_SECONDS = 3600

RUN = {"run": sys.argv[1]}
START = f"{sys.argv[1]}-start"
preempted = asyncio.Event()


async def prepare() -> None:
    """Sets the task up once, saves that state for the graders, and forks the group from it."""
    # If the trainer dies without warning, its episodes are paused when their time is up.
    async with await AsyncSandbox.create(lifecycle={"on_timeout": "pause"}) as source:
        await source.files.write("calc.py", TASK)
        await source.create_snapshot(START)
        for child in await source.fork(LIFE_SECONDS, len(SCRIPTS), metadata=RUN):
            if isinstance(child, Exception):
                await AsyncSandbox.kill_all(RUN)
                raise child


async def act(record: Record, script: list[str]) -> None:
    """Runs the commands that the record does not have yet."""
    # A sandbox that fails ends its episode, and its record says whose fault that was.
    with suppress(SandboxException):
        sandbox = await AsyncSandbox.connect(record.sandbox_id, LIFE_SECONDS)
        for command in script[len(record.commands) :]:
            await asyncio.sleep(THINKING_SECONDS)
            if preempted.is_set():
                return
            with suppress(CommandExitException):
                await sandbox.commands.run(command, user="root", cwd="/home/user")


async def grade(sandbox_id: str) -> float | None:
    """The episode's reward, or None if the machine has spoilt it."""
    try:
        grader = await AsyncSandbox.create(START, carry=Carry(sandbox_id, "/home/user/calc.py"))
    except SandboxException as error:
        fault = (await AsyncSandbox.get_record(sandbox_id)).fault
        if fault is None and not isinstance(error, CarryException):
            raise
        return None if fault == "machine" else 0
    output = None
    async with grader:
        # The episode's code runs here, so it can fail, hang, or crash the grader.
        with suppress(CommandExitException, TimeoutException):
            output = (await grader.commands.run(TEST)).stdout
    faults = [(await AsyncSandbox.get_record(it)).fault for it in (sandbox_id, grader.sandbox_id)]
    if "machine" in faults:
        return None
    return float(output == ANSWER and "guest" not in faults)


async def episode(record: Record, script: list[str]) -> None:
    is_done = record.reward is not None or record.end_reason == "killed"
    if not is_done:
        await act(record, script)
        if preempted.is_set():
            return
        await AsyncSandbox.set_reward(record.sandbox_id, await grade(record.sandbox_id))
    await AsyncSandbox.kill(record.sandbox_id)


async def records() -> list[Record]:
    """The run's episodes, in the same order each time."""
    return sorted([it async for it in AsyncSandbox.export(RUN)], key=lambda it: it.sandbox_id)


async def main() -> None:
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, preempted.set)
    if await records():
        print("resumed:", len((await AsyncSandbox.resume_all(RUN)).done), flush=True)
    else:
        await prepare()
        print("forked:", len(SCRIPTS), flush=True)

    await asyncio.gather(*map(episode, await records(), SCRIPTS.values()))
    if preempted.is_set():
        print("paused:", len((await AsyncSandbox.pause_all(RUN)).done))
        return

    # A trainer would compute the group's advantages from those that have a reward.
    for name, record in zip(SCRIPTS, await records(), strict=True):
        outcome = "dropped" if record.reward is None else f"reward {record.reward:g}"
        print(f"{name}: {outcome}" + (f", fault: {record.fault}" if record.fault else ""))
    await AsyncSandbox.delete_snapshot(START)


asyncio.run(main())
