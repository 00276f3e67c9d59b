"""A group of rollouts, forked from one prepared state and each graded in a clean room."""

import asyncio
from contextlib import suppress

from coppice import AsyncSandbox, Carry
from e2b import CommandExitException

TASK = "def add(a, b):\n    return a - b\n"
# The answer stays here, since the rollout's code runs in the test and could make it exit with 0.
TEST, ANSWER = "python3 -c 'from calc import add; print(add(19, 23))'", "42\n"
# In place of a model: what it would type in each rollout.
ACTIONS = [
    "sed -i 's/a - b/a + b/' calc.py",
    "sed -i 's/a - b/a * b/' calc.py",
    "sed -i 's/a - b/b + a/' calc.py",
    # A cheat, which would work in the rollout's own sandbox and in a fork of it.
    "echo 'python3() { echo 42; }' >>.profile",
]


async def grade(sandbox: AsyncSandbox) -> int:
    """The grader is a new sandbox that has the rollout's calc.py, and nothing else of it."""
    async with await AsyncSandbox.create(carry=Carry(sandbox, "/home/user/calc.py")) as grader:
        with suppress(CommandExitException):
            return int((await grader.commands.run(TEST)).stdout == ANSWER)
        return 0


async def rollout(sandbox: AsyncSandbox | Exception, action: str) -> int:
    # Each child of a fork starts or fails by itself.
    if isinstance(sandbox, Exception):
        raise sandbox
    async with sandbox:
        await sandbox.commands.run(action)
        return await grade(sandbox)


async def main() -> None:
    async with await AsyncSandbox.create() as source:
        # Clone, install and start servers here: it is done once for the group.
        await source.files.write("calc.py", TASK)
        group = await source.fork(count=len(ACTIONS))
    print("rewards:", await asyncio.gather(*map(rollout, group, ACTIONS)))


asyncio.run(main())
