"""Depth-first search in one sandbox: a snapshot at each node, and a rollback to try the next move.

The puzzle is to get from 2 to 9. The state is a file, but processes and their memory roll back too.
"""

from coppice import Sandbox

MOVES = ["* 2", "+ 5"]
GOAL = 9


def search(sandbox: Sandbox) -> list[str] | None:
    """The moves from the sandbox's present state to the goal."""
    number = int(sandbox.files.read("number"))
    if number >= GOAL:
        return [] if number == GOAL else None
    here = sandbox.create_snapshot().snapshot_id
    try:
        for move in MOVES:
            sandbox.commands.run(f"echo $(($(<number) {move})) >number")
            if (rest := search(sandbox)) is not None:
                return [move, *rest]
            sandbox.rollback(here)
        return None
    finally:
        Sandbox.delete_snapshot(here)


with Sandbox.create() as sandbox:
    sandbox.files.write("number", "2")
    print("moves:", search(sandbox))
