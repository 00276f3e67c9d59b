"""Depth-first search in one sandbox: a snapshot at each node, and a rollback to try the next move.

The puzzle is to get from 2 to 9. The state is a file, but processes and their memory roll back too.
"""

import os

import httpx
from e2b import Sandbox

MOVES = ["* 2", "+ 5"]
GOAL = 9


def roll_back(sandbox: Sandbox, snapshot_id: str) -> None:
    """Coppice's own route. The sandbox keeps its ID and token, so the SDK's object stays good."""
    httpx.post(
        f"{os.environ['E2B_API_URL']}/sandboxes/{sandbox.sandbox_id}/rollback",
        headers={"X-API-Key": os.environ["E2B_API_KEY"]},
        json={"snapshotID": snapshot_id},
        timeout=120,
    ).raise_for_status()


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
            roll_back(sandbox, here)
        return None
    finally:
        Sandbox.delete_snapshot(here)


with Sandbox.create() as sandbox:
    sandbox.files.write("number", "2")
    print("moves:", search(sandbox))
