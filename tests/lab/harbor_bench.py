"""Times a group of Harbor trials with the stock E2B provider and with ours. Argument: the engine.

Each way runs once to build its template, and is then timed in turns with the other.
"""

import json
import shutil
import statistics
import sys
import tempfile
from datetime import datetime
from pathlib import Path

from . import images
from .machine import machine
from .node import running_node
from .programs import HARBOR, rewards, run, trials
from .util import REPO

TRIALS = 8
ROUNDS = 3
# Stands for an agent's install, which Harbor repeats in each trial.
INSTALL = "cp -r /usr/lib/python3*/json /opt && python3 -S -m compileall -qf /opt/json"
PROVIDERS = {"stock": "e2b", "coppice": "coppice_harbor:Coppice"}


def group(provider: str, install: str, count: int) -> float:
    """The seconds from the first trial's start to the last one's end."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        task = shutil.copytree(REPO / "tests/frameworks/task", folder / "task")
        options = [f"--env={PROVIDERS[provider]}", f"--n-attempts={count}", f"-n{count}"]
        if install and provider == "coppice":
            options.append(f"--ek=setup={install}")
        elif install:
            with (task / "solution/solve.sh").open("a") as solution:
                solution.write(f"{install}\n")
        run(folder, HARBOR, "run", "--path=task", "--agent=oracle", *options)
        assert rewards(folder) == [("task", 1)] * count
        times = [
            datetime.fromisoformat(trial[moment].replace("Z", "+00:00")).timestamp()
            for trial in trials(folder)
            for moment in ("started_at", "finished_at")
        ]
        return max(times) - min(times)


with machine(sys.argv[1]) as host, running_node(host) as node, images.registry(host, False):
    images.publish(host, "debian", images.debian_layer())
    for provider in PROVIDERS:
        print(json.dumps({"first trial": provider, "seconds": group(provider, "", 1)}), flush=True)
    for install in ("", INSTALL):
        rounds = [{it: group(it, install, TRIALS) for it in PROVIDERS} for _ in range(ROUNDS)]
        medians = {it: statistics.median(taken[it] for taken in rounds) for it in PROVIDERS}
        print(json.dumps({"install": bool(install), **medians, "rounds": rounds}), flush=True)
