"""Runs other people's programs under `coppice docker`, against a node or a gateway."""

import io
import json
import tarfile
from pathlib import Path

from lab.docker import client_env
from lab.node import Node
from lab.programs import INSTALLED, run
from lab.util import COPPICE, PATIENCE

# What would otherwise look for the internet as it starts.
OFFLINE = {"HF_HUB_OFFLINE": "1", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def through_docker(node: Node, folder: Path, *argv: str | Path, **variables: str) -> str:
    """The output of a program that must succeed, with `folder` as its home."""
    env = client_env(node) | OFFLINE | {"HOME": str(folder)} | variables
    return run(folder, COPPICE, "docker", "--", *argv, **env)


def folder_layer(folder: Path, name: str) -> bytes:
    """A layer that holds `folder` as `name`, and keeps the times of its files."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.add(folder, name)
    return archive.getvalue()


def check_mini_swe_agent(node: Node, folder: Path, image: str) -> None:
    """A scripted model solves a task in a container of `image`, which must have bash."""
    commands = [
        "echo $((6 * FACTOR)) >answer; pwd; id -u",
        "echo wrong >&2; exit 3",
        "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; cat answer",
    ]
    outputs = [
        {"role": "assistant", "content": "Next.", "extra": {"actions": [{"command": command}]}}
        for command in commands
    ]
    config = {
        "agent": {"system_template": "Use the shell.", "instance_template": "{{task}}"},
        "model": {"model_class": "deterministic", "model_name": "scripted", "outputs": outputs},
        "environment": {
            "environment_class": "docker",
            "image": image,
            "cwd": "/task",
            "env": {"FACTOR": "7"},
            "timeout": PATIENCE,
            "pull_timeout": 3 * PATIENCE,
        },
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    options = ["--config=config.yaml", "--agent-class=default", "--output=trajectory.json"]
    mini = INSTALLED / "mini-swe-agent/bin/mini"
    through_docker(node, folder, mini, *options, "--task=Multiply.", MSWEA_CONFIGURED="1")

    trajectory = json.loads((folder / "trajectory.json").read_text())
    seen = [message.get("extra", {}) for message in trajectory["messages"]]
    results = [(it["returncode"], it["raw_output"]) for it in seen if "returncode" in it]
    assert results == [(0, "/task\n0\n"), (3, "wrong\n")], results
    info = trajectory["info"]
    assert (info["exit_status"], info["submission"]) == ("Submitted", "42\n"), info
