"""A group of rollouts, forked from one prepared state and each graded in a throw-away fork."""

import asyncio

from e2b import AsyncSandbox, CommandExitException

TASK = "def add(a, b):\n    return a - b\n"
TEST = "from calc import add\nassert add(2, 3) == 5\n"
# In place of a model: what it would type in each rollout.
ACTIONS = [f"sed -i 's/a - b/{guess}/' calc.py" for guess in ("a + b", "a * b", "b + a", "a")]


async def fork(sandbox: AsyncSandbox, count: int) -> list[AsyncSandbox]:
    """Each child starts or fails by itself."""
    children = []
    for child in await sandbox.fork(count=count):
        if isinstance(child, Exception):
            raise child
        children.append(child)
    return children


async def grade(sandbox: AsyncSandbox) -> int:
    """The test never reaches the rollout's own sandbox, which could go on afterwards."""
    (grader,) = await fork(sandbox, 1)
    async with grader:
        await grader.files.write("hidden_test.py", TEST)
        try:
            await grader.commands.run("python3 hidden_test.py")
        except CommandExitException:
            return 0
        return 1


async def rollout(sandbox: AsyncSandbox, action: str) -> int:
    async with sandbox:
        await sandbox.commands.run(action)
        return await grade(sandbox)


async def main() -> None:
    async with await AsyncSandbox.create() as source:
        # Clone, install and start servers here: it is done once for the group.
        await source.files.write("calc.py", TASK)
        group = await fork(source, len(ACTIONS))
    print("rewards:", await asyncio.gather(*map(rollout, group, ACTIONS)))


asyncio.run(main())
