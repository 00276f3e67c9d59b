"""Harbor's E2B provider, with another way to start."""

import asyncio
import copy
import json
import os
import shlex
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import e2b
from coppice import AsyncSandbox, Carry
from e2b import AsyncCommandHandle, RateLimitException, SandboxException
from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import EnvironmentCapabilities
from harbor.environments.compose_service_ops import ComposeServiceOpsMixin
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    DOCKERFILE_NAME,
    should_upload_environment_dir,
    should_use_prebuilt_docker_image,
)
from harbor.environments.docker import self_bind_mount
from harbor.environments.e2b import E2BEnvironment, E2BOptions
from pydantic import ConfigDict, Field

from . import entrypoint, sources
from .builds import Recipe, Template, build
from .compose import DOCKERFILE, Compose

# As `docker exec` runs a command. A login shell would read the image's profiles first.
SHELL = ["/bin/bash", "-c"]
TRANSFER_STEP_SECONDS = 60
ALLOW_OVERCOMMIT = "echo 1 >/proc/sys/vm/overcommit_memory"


class Options(E2BOptions):
    setup: str | None = Field(
        default=None, description="A command that root runs once for each task, before the forks."
    )
    compose_image: str = Field(
        default="debian:trixie-slim",
        description="What Compose runs on: an image with Docker and bash, or Debian 13 or later.",
    )
    # Harbor reads an option that looks like a number as one.
    model_config = ConfigDict(coerce_numbers_to_str=True)
    record: str | None = Field(default=None, description="Record the network under this name.")
    replay: str | None = Field(default=None, description="Replay the recording of this name.")
    as_of: str | None = Field(default=None, description="Show packages as they were at this date.")
    live: str | None = Field(default=None, description="Hosts that those three leave alone.")


class Coppice(ComposeServiceOpsMixin, E2BEnvironment):
    options_model = Options
    options: Options
    _template: Template
    # A separate verifier does not get the agent's set-up.
    agent_only_kwargs = E2BEnvironment.agent_only_kwargs | {"setup"}

    @staticmethod
    def type() -> Any:
        return "coppice"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return super().capabilities.model_copy(update={"docker_compose": True})

    @property
    def _uses_compose(self) -> bool:
        has_file = (self.environment_dir / COMPOSE_FILE_NAME).exists()
        return has_file or bool(self.extra_docker_compose_paths)

    @cached_property
    def _compose(self) -> Compose | None:
        return Compose(self) if self._uses_compose else None

    def _compose_service_transport(self, service: str | None) -> Compose:
        if self._compose is None:
            raise self._compose_unsupported(service)
        return self._compose

    @cached_property
    def _job_labels(self) -> dict[str, str]:
        """Empty for a trial that is part of no job.

        Harbor does not tell an environment its job, but has written the ID into the trial's folder,
        which is in a folder that has the job's name.
        """
        job_id = self.job_id
        with suppress(FileNotFoundError):
            job_id = job_id or json.loads(self.trial_paths.config_path.read_text()).get("job_id")
        name = self.trial_paths.trial_dir.resolve().parent.name
        return {"harbor.job_id": str(job_id), "harbor.job_name": name} if job_id else {}

    @property
    def _gateway_labels(self) -> dict[str, str]:
        given = self.options.model_dump(include={"record", "replay", "as_of", "live"})
        labels = {f"coppice.{key.replace('_', '-')}": it for key, it in given.items() if it}
        if labels and self._compose:
            raise ValueError(
                "A Compose task's containers would not trust the egress gateway: "
                "leave out `record`, `replay`, `as_of` and `live`."
            )
        return labels

    def _labels(self, role: str) -> dict[str, str]:
        labels = {"environment_name": self.environment_name, "harbor.role": role}
        labels |= self._job_labels | self._gateway_labels
        if role != "source":
            labels["harbor.trial_name"] = self.trial_paths.trial_dir.name
            if self.context_id:
                labels["harbor.context_id"] = str(self.context_id)
        # The node sums runs up by this label, so only one sandbox of a trial may have it.
        if role == "agent" and self._job_labels:
            labels["run"] = labels["harbor.job_name"]
        return labels

    @property
    def sandbox_id(self) -> str:
        return self._started.sandbox_id

    @property
    def working_directory(self) -> str:
        return self.task_env_config.workdir or self._template.workdir

    @property
    def _started(self) -> e2b.AsyncSandbox:
        if not self._sandbox:
            raise RuntimeError("The environment has not been started.")
        return self._sandbox

    async def start(self, force_build: bool) -> None:
        # All that the state of a prepared sandbox depends on.
        task = [
            self._job_labels,
            self.environment_dir.resolve(),
            self.environment_id,
            self.extra_docker_compose_paths,
            # Their sources are each trial's own folders on this machine.
            list(map(self_bind_mount, self._mounts)),
            self._enable_environment_dir_upload,
            self._startup_env(),
            self._recipe(force_build),
            force_build,
            *(it.model_dump() for it in (self.task_env_config, self.options, self.network_policy)),
        ]
        self._sandbox, template = await sources.fork(
            json.dumps(task, default=str),
            lambda: self._prepare(force_build),
            self._sandbox_timeout_sec,
            self._labels("verifier" if "__verifier__" in self.session_id else "agent"),
        )
        self._take_defaults(template)
        self.logger.debug("The trial runs in sandbox %s", self.sandbox_id)
        await self._begin()

    async def _begin(self) -> None:
        if self._renew_interval_sec > 0:
            self._renew_task = asyncio.create_task(self._renew_loop())
        # After the fork, so that trials share nothing that it draws or starts.
        if self._has_entrypoint(self._template):
            await entrypoint.start(self._started, self._template)

    @asynccontextmanager
    async def clean_room(
        self, carry: Carry, on_create: Callable[[str], None]
    ) -> AsyncIterator["Coppice"]:
        """An environment like this one, in a fresh sandbox of its template that has `carry`."""
        if self._compose:
            raise ValueError(
                "A Compose task's files are in Docker's storage, and cannot be carried."
            )
        room = copy.copy(self)
        room._sandbox = room._renew_task = None
        create = partial(room._create_clean, carry)
        try:
            try:
                await create()
            except RateLimitException:
                # Trials that fill a node or a quota would wait for each other for ever.
                with suppress(SandboxException):
                    await self._started.pause()
                await sources.when_there_is_room(create)()
            on_create(room.sandbox_id)
            self.logger.debug("The verifier runs in sandbox %s", room.sandbox_id)
            await room._apply_network_policy(self.network_policy)
            await room.ensure_dirs(self._mount_targets(writable_only=True))
            await room._begin()
            await room.run_healthcheck()
            yield room
        finally:
            await asyncio.shield(room.stop(delete=True))

    async def resume(self) -> None:
        """Makes the sandbox run again, if it was paused to make room for a clean room."""
        await sources.when_there_is_room(self._started.connect)(self._sandbox_timeout_sec)

    async def _create_clean(self, carry: Carry) -> None:
        image = self.task_env_config.docker_image or self.options.prebuilt_template_id
        if not should_upload_environment_dir(self.environment_dir, docker_image=image):
            await self._create(self._template.reference, "verifier", carry)
            return
        # This task's files are in no image, and an upload after the carry would undo the agent's
        # work on them.
        sandbox = await self._create(self._template.reference, "verifier")
        await self._upload_environment_dir_after_start()
        uploaded = (await sandbox.create_snapshot()).snapshot_id
        try:
            await self.stop(delete=True)
            await self._create(uploaded, "verifier", carry)
        finally:
            await asyncio.shield(AsyncSandbox.delete_snapshot(uploaded))

    async def _create(self, start: str, role: str, carry: Carry | None = None) -> AsyncSandbox:
        # If what follows fails, `stop` ends the sandbox.
        sandbox = self._sandbox = await AsyncSandbox.create(
            start,
            timeout=self._sandbox_timeout_sec,
            metadata=self._labels(role),
            envs={} if self._compose else self._startup_env(),
            carry=carry,
        )
        if self._allow_memory_overcommit:
            await sandbox.commands.run(ALLOW_OVERCOMMIT, user="root", cwd="/", shell=SHELL)
        return sandbox

    def _has_entrypoint(self, template: Template) -> bool:
        # Under Compose, the template is only what Docker runs on.
        return bool(template.entrypoint) and not self._compose

    def _take_defaults(self, template: Template) -> None:
        self._template = template
        self._captured_user, self._workdir = template.user, template.workdir

    def _recipe(self, force_build: bool) -> Recipe:
        folder, image = self.environment_dir, self.task_env_config.docker_image
        size = (self._cpu_count, self._effective_memory_mb, self._effective_storage_mb)
        if name := self.options.prebuilt_template_id:
            return Recipe(f"FROM {name}", None, *size)
        if self._compose:
            return Recipe(DOCKERFILE.format(image=self.options.compose_image), None, *size)
        if should_use_prebuilt_docker_image(folder, docker_image=image, force_build=force_build):
            return Recipe(f"FROM {image}", None, *size)
        return Recipe((folder / DOCKERFILE_NAME).read_text("utf-8-sig"), folder, *size)

    async def _prepare(self, force_build: bool) -> sources.Source:
        recipe = self._recipe(force_build)
        content_id = self.environment_id if recipe.context else ""
        template = await build(recipe, content_id, self._gateway_labels, force_build, self.logger)
        self._take_defaults(template)
        sandbox = await self._create(template.reference, "source")
        # Images are pulled and built before the task's network policy holds, as under Docker.
        if self._compose:
            await self._compose.up(sandbox)
        await self._apply_network_policy(self.network_policy)
        if not self._compose:
            # The upload may make the task's working directory, which the next command needs.
            await self._upload_environment_dir_after_start()
            await self.ensure_dirs(self._mount_targets(writable_only=True))
        # Harbor runs it in each trial too, and it may wait for what the entrypoint starts there.
        if not self._has_entrypoint(template):
            await self.run_healthcheck()
        if self.options.setup:
            done = await self.exec(self.options.setup, user="root")
            if done.return_code:
                said = f"{done.stdout}{done.stderr}"
                raise SandboxBuildFailedError(f"`setup` exited with {done.return_code}: {said}")
        self._sandbox = None
        return sources.Source(sandbox, template)

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if not self._compose:
            return await super().exec(command, cwd, env, timeout_sec, user)
        cwd, user = cwd or self.task_env_config.workdir, self._resolve_user(user)
        return await self._compose.exec(command, cwd, self._merge_env(env), timeout_sec, user)

    async def _dispatch_command(  # type: ignore[override]
        self,
        command: str,
        *,
        cwd: str | None,
        env: dict[str, str] | None,
        timeout_sec: int | None,
        user: str,
    ) -> AsyncCommandHandle:
        limit = timeout_sec or 0
        return await self._started.commands.run(
            command, shell=SHELL, background=True, cwd=cwd, envs=env, timeout=limit, user=user
        )

    async def _run_as_root(self, command: str, timeout_sec: int) -> ExecResult:
        """For transfers. Like `docker cp`, they work in an image that has no `tar` or `gzip`."""
        command = f'PATH="$PATH:{entrypoint.TOOLS}"; {command}'
        handle = await self._dispatch_command(
            command, cwd="/", env=None, timeout_sec=timeout_sec, user="root"
        )
        return await self._wait_reattaching(handle, timeout_sec)

    async def _transfer_step(self, *argv: str) -> str:
        done = await self._run_as_root(shlex.join(argv), TRANSFER_STEP_SECONDS)
        if done.return_code:
            raise RuntimeError(f"`{shlex.join(argv)}` failed: {done.stderr}")
        return done.stdout or ""

    async def _put_file(self, source: Path | str, target: str) -> None:
        """Uploads to the sandbox itself, with the file's mode and date."""
        await super().upload_file(source, target)
        await self._transfer_step("touch", "-d", f"@{int(os.stat(source).st_mtime)}", target)

    async def _get_file(self, source: str, target: Path | str) -> None:
        """Downloads from the sandbox itself, with the file's mode and date."""
        await super().download_file(source, target)
        mode, date = (await self._transfer_step("stat", "-Lc", "%a %Y", source)).split()
        os.chmod(target, int(mode, 8) & 0o777 | 0o600)
        os.utime(target, (int(date), int(date)))

    @property
    def _files(self) -> Any:
        """Where the task's files are: in its main container, or else in the sandbox."""
        return self._compose or super()

    # Harbor's own are wrapped in retries, which gives them another type.
    async def upload_file(self, source_path: Path | str, target_path: str) -> None:  # type: ignore[override]
        if self._compose:
            return await self._compose.upload_file(source_path, target_path)
        is_folder = await self._run_as_root(
            shlex.join(["test", "-d", target_path]), TRANSFER_STEP_SECONDS
        )
        if target_path.endswith("/") or not is_folder.return_code:
            target_path = f"{target_path.rstrip('/')}/{Path(source_path).name}"
        await self._put_file(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:  # type: ignore[override]
        await self._files.upload_dir(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:  # type: ignore[override]
        if self._compose:
            return await self._compose.download_file(source_path, target_path)
        await self._get_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:  # type: ignore[override]
        await self._files.download_dir(source_dir, target_dir)

    # The E2B provider's do not follow links.
    async def is_dir(self, path: str, user: str | int | None = None) -> bool:
        return await BaseEnvironment.is_dir(self, path, user)

    async def is_file(self, path: str, user: str | int | None = None) -> bool:
        return await BaseEnvironment.is_file(self, path, user)
