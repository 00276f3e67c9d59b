"""Docker's own clients, in front of `coppice docker`."""

import json
import shlex
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from .host import Result
from .node import Node
from .util import COPPICE, PATIENCE, TARGET

# Where scripts/install-deps puts them.
CLIENTS = TARGET / "tools/bin"
# conda-forge's buildx does not know its own version, without which Compose refuses to use it.
BUILDX = """#!/bin/sh
[ "$1" = docker-cli-plugin-metadata ] || exec {0} "$@"
{0} "$@" | sed 's/0.0.0+unknown/{1}/'
"""
needs_clients = pytest.mark.skipif(
    not (CLIENTS / "docker-buildx").exists(), reason="Docker's clients come through micromamba"
)


def client_env(node: Node) -> dict[str, str]:
    """An environment with Docker's CLI and its plug-ins, in which they find no engine."""
    env = node.cli_env()
    plugins = Path(env["HOME"], ".docker/cli-plugins")
    if not plugins.exists():
        plugins.mkdir(parents=True)
        (plugins / "docker-compose").symlink_to(CLIENTS / "docker-compose")
        (package,) = CLIENTS.parent.glob("conda-meta/docker-buildx-*.json")
        version = json.loads(package.read_text())["version"]
        (plugins / "docker-buildx").write_text(BUILDX.format(CLIENTS / "docker-buildx", version))
        (plugins / "docker-buildx").chmod(0o755)
    return env | {
        "PATH": f"{CLIENTS}:{env['PATH']}",
        "DOCKER_CONFIG": str(plugins.parent),
        "DOCKER_HOST": "unix:///nonexistent",
    }


class Docker:
    """The CLI, pointed at a front end that runs."""

    def __init__(self, env: dict[str, str], front: subprocess.Popen[str]) -> None:
        self.env, self.front = env, front

    def attempt(self, line: str, stdin: str = "", **variables: str) -> Result:
        done = subprocess.run(
            [CLIENTS / "docker", *shlex.split(line)],
            input=stdin,
            env=self.env | variables,
            capture_output=True,
            text=True,
            timeout=3 * PATIENCE,
            check=False,
        )
        return Result(done.returncode, done.stdout, done.stderr)

    def __call__(self, line: str, stdin: str = "", **variables: str) -> str:
        """The output of a command that must succeed."""
        done = self.attempt(line, stdin, **variables)
        assert done.status == 0, f"docker {line}: {done}"
        return done.out.strip()

    def refusal(self, line: str, stdin: str = "") -> str:
        done = self.attempt(line, stdin)
        assert done.status != 0, f"docker {line}: {done}"
        return done.err

    def inspect(self, name: str) -> Any:
        return json.loads(self(f"inspect {name}"))[0]


@contextmanager
def front_end(node: Node, flags: str = "", **variables: str) -> Iterator[Docker]:
    """Runs `coppice docker` on this machine, as a client of `node`."""
    env = client_env(node) | variables
    with tempfile.TemporaryDirectory() as folder:
        argv = [str(COPPICE), "docker", "--socket", f"{folder}/docker.sock", *shlex.split(flags)]
        with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True) as front:
            try:
                assert front.stdout
                _, assignment = shlex.split(front.stdout.readline())
                yield Docker(env | {"DOCKER_HOST": assignment.partition("=")[2]}, front)
            finally:
                front.terminate()
