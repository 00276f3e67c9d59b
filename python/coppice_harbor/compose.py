"""Docker Compose in the sandbox. Harbor's own class turns each operation into a `compose` call."""

import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from e2b import AsyncSandbox
from harbor.environments.base import ExecResult, SandboxBuildFailedError
from harbor.environments.definition import COMPOSE_FILE_NAME, DOCKERFILE_NAME
from harbor.environments.dind_compose import DinDComposeOps
from harbor.environments.docker import self_bind_mount
from harbor.environments.docker.compose_env import ComposeInfraEnvVars, legacy_log_mount_env_vars
from harbor.environments.e2b import E2BEnvironment

from .entrypoint import COMMAND

if TYPE_CHECKING:
    from .environment import Coppice

FOLDER = "/harbor"
CONTEXT = f"{FOLDER}/environment"
DOCKERFILE = """FROM {image}
USER root
RUN docker compose version || {{ apt-get update && apt-get install -y --no-install-recommends \\
    ca-certificates docker.io docker-cli docker-buildx docker-compose; }}
"""
START_DOCKER = f"""
    setsid dockerd >{FOLDER}/dockerd.log 2>&1 </dev/null &
    until docker version >/dev/null 2>&1; do
        kill -0 $! || {{ tail {FOLDER}/dockerd.log >&2; exit 1; }}
        sleep 0.2
    done
"""


class Compose(DinDComposeOps):
    _SELF_BIND_LOG_DIRS = True
    # As `docker exec`, which keeps the image's PATH.
    _MAIN_LOGIN_SHELL = False
    _env: "Coppice"

    def __init__(self, environment: "Coppice") -> None:
        self._env = environment
        self.own_file = environment.environment_dir / COMPOSE_FILE_NAME
        self.extra_files = {
            f"{FOLDER}/extra-{number}.yaml": path
            for number, path in enumerate(environment.extra_docker_compose_paths)
        }

    async def up(self, sandbox: AsyncSandbox) -> None:
        task = self._env
        main: dict[str, object] = {"command": COMMAND}
        if task.task_env_config.docker_image:
            main["image"] = task.task_env_config.docker_image
        elif (task.environment_dir / DOCKERFILE_NAME).exists():
            main["build"] = {"context": CONTEXT}
        # Compose would take a `$` for a variable.
        variables = {name: value.replace("$", "$$") for name, value in task._startup_env().items()}
        last = {"environment": variables, "volumes": list(map(self_bind_mount, task._mounts))}
        for name, service in (("first", main), ("last", last)):
            text = json.dumps({"services": {"main": service}})
            await sandbox.files.write(f"{FOLDER}/{name}.json", text, user="root")
        for path, file in self.extra_files.items():
            await self._stage_file_to_host(file, path)
        await self._stage_dir_to_host(task.environment_dir, CONTEXT)
        folders = task._ensure_dirs_command([FOLDER, *task._mount_targets()])
        for command in (folders, START_DOCKER, self._command(["up", "--build", "--wait"])):
            done = await self._host_exec(command)
            if done.return_code:
                raise SandboxBuildFailedError(f"Compose did not start: {done.stdout}{done.stderr}")

    def _command(self, arguments: list[str]) -> str:
        own = [f"{CONTEXT}/{COMPOSE_FILE_NAME}"] if self.own_file.exists() else []
        files = [f"{FOLDER}/first.json", *own, *self.extra_files, f"{FOLDER}/last.json"]
        options = ["--project-name=task", f"--project-directory={CONTEXT}"]
        options += [f"--file={file}" for file in files]
        return shlex.join(["docker", "compose", *options, *arguments])

    async def _compose_exec(
        self, subcommand: list[str], timeout_sec: int | None = None
    ) -> ExecResult:
        return await self._host_exec(self._command(subcommand), timeout_sec)

    async def _host_exec(self, command: str, timeout_sec: int | None = None) -> ExecResult:
        task, memory = self._env, self._env._effective_memory_mb
        harbors = ComposeInfraEnvVars(
            main_image_name="task-main",
            context_dir=CONTEXT,
            prebuilt_image_name=task.task_env_config.docker_image,
            cpus=task._effective_cpus,
            memory=f"{memory}M" if memory else None,
        )
        variables = harbors.to_env_dict()
        variables |= legacy_log_mount_env_vars(task._mounts, host_value="target")
        # The task's PATH and HOME are for its container.
        tasks = {k: v for k, v in task._startup_env().items() if k not in ("PATH", "HOME")}
        handle = await task._dispatch_command(
            command, cwd="/", env=tasks | variables, timeout_sec=timeout_sec, user="root"
        )
        return await task._wait_reattaching(handle, timeout_sec)

    async def _stage_file_to_host(self, source_path: Path | str, host_path: str) -> None:
        await self._env._put_file(source_path, host_path)

    async def _stage_dir_to_host(self, source_dir: Path | str, host_dir: str) -> None:
        await E2BEnvironment.upload_dir(self._env, source_dir, host_dir)

    async def _fetch_file_from_host(self, host_path: str, target_path: Path | str) -> None:
        await self._env._get_file(host_path, target_path)

    async def _fetch_dir_from_host(self, host_dir: str, target_dir: Path | str) -> None:
        await E2BEnvironment.download_dir(self._env, host_dir, target_dir)
