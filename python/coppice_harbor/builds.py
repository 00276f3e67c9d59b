"""Builds a Dockerfile on the node."""

import asyncio
import hashlib
import json
import logging
import tarfile
import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import httpx
from docker.utils.build import PatternMatcher
from e2b import ConnectionConfig
from harbor.environments.base import SandboxBuildFailedError

POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Template:
    reference: str
    user: str
    workdir: str
    # Each is a program and its arguments, or empty.
    entrypoint: list[str]
    healthcheck: list[str]


@dataclass(frozen=True)
class Recipe:
    dockerfile: str
    context: Path | None
    cpus: int | None
    memory_mb: int | None
    disk_mb: int | None


def shown(folder: Path) -> list[str]:
    """The paths in a build context that its ignore file leaves."""
    files = [folder / "Dockerfile.dockerignore", folder / ".dockerignore"]
    text = next((file.read_text("utf-8-sig") for file in files if file.exists()), "")
    patterns = [line for line in map(str.strip, text.splitlines()) if line and line[0] != "#"]
    matcher = PatternMatcher(patterns)
    # It ends with a rule of its own that keeps .dockerignore, which BuildKit does not have.
    matcher.patterns.pop()
    return sorted(matcher.walk(str(folder)))


def pack(folder: Path | None, to: IO[bytes]) -> str:
    """Writes a build context, and returns its hash."""

    def plain(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        return entry.replace(mtime=int(entry.mtime), uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(fileobj=to, mode="w") as tar:
        if folder:
            for name in shown(folder):
                tar.add(folder / name, name, recursive=False, filter=plain)
    to.seek(0)
    digest = hashlib.sha256()
    while chunk := to.read(1 << 20):
        digest.update(chunk)
    to.seek(0)
    return digest.hexdigest()


async def chunks(file: IO[bytes]) -> AsyncIterator[bytes]:
    while chunk := file.read(1 << 20):
        yield chunk


def answer(response: httpx.Response) -> Any:
    if response.is_error:
        raise SandboxBuildFailedError(f"Coppice answered {response.status_code}: {response.text}")
    return response.json() if response.content else None


async def build(
    recipe: Recipe, content_id: str, metadata: dict[str, str], force: bool, log: logging.Logger
) -> Template:
    """The template of `recipe`, whose files have the ID `content_id`. `metadata` sets up the
    egress gateway for its steps.

    The node is always asked to build, since an image's tag may have moved. Without `force`, it runs
    no step that it has run before, and keeps a template that would come out the same.
    """
    config = ConnectionConfig()
    headers = {"X-API-Key": config.api_key or ""}
    size = {"cpuCount": recipe.cpus, "memoryMB": recipe.memory_mb, "minFreeDiskMb": recipe.disk_mb}
    content = json.dumps([recipe.dockerfile, content_id, size, *metadata.items()])
    name = f"harbor-{hashlib.sha256(content.encode()).hexdigest()[:32]}"
    # The trial's own time limit bounds all of this.
    async with httpx.AsyncClient(base_url=config.api_url, headers=headers, timeout=None) as api:
        reserved = answer(await api.post("/v3/templates", json={"name": name, **size}))
        template = f"/templates/{reserved['templateID']}"
        with tempfile.TemporaryFile() as tar:
            context = await asyncio.to_thread(pack, recipe.context, tar)
            link = answer(await api.get(f"{template}/files/{context}"))
            if not link["present"]:
                answer(await api.put(link["url"], content=chunks(tar)))
        file = {"text": recipe.dockerfile, "context": context, "noStart": True, "noUser": True}
        path = f"{template}/builds/{reserved['buildID']}"
        order = {"dockerfile": file, "force": force} | ({"metadata": metadata} if metadata else {})
        answer(await api.post(f"/v2{path}", json=order))
        built = await follow(api, path, log)
    # A template that is named in FROM may have started its entrypoint already.
    entrypoint = [] if built["isStarted"] else built["entrypoint"]
    reference = f"{name}:{reserved['buildID']}"
    workdir = built["workdir"] or "/"
    return Template(reference, built["user"], workdir, entrypoint, built["healthcheck"])


async def follow(api: httpx.AsyncClient, path: str, log: logging.Logger) -> Any:
    """Returns what the build says about running its template."""
    offset = 0
    while True:
        status = answer(await api.get(f"{path}/status", params={"logsOffset": offset}))
        for line in status["logs"]:
            log.debug("[build] %s", line)
        offset += len(status["logs"])
        if status["logs"]:
            continue
        if status["status"] == "ready":
            return status["config"]
        if status["status"] == "error":
            raise SandboxBuildFailedError(status["reason"]["message"])
        await asyncio.sleep(POLL_SECONDS)
