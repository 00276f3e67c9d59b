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
from docker.utils.build import exclude_paths
from e2b import ConnectionConfig
from harbor.environments.base import SandboxBuildFailedError

POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Template:
    reference: str
    user: str
    workdir: str


@dataclass(frozen=True)
class Recipe:
    dockerfile: str
    context: Path | None
    cpus: int | None
    memory_mb: int | None
    disk_mb: int | None


def pack(folder: Path | None, to: IO[bytes]) -> str:
    """Writes a build context, and returns its hash, which no time and no owner is part of."""

    def plain(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        return entry.replace(mtime=0, uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(fileobj=to, mode="w") as tar:
        if folder:
            ignore = folder / ".dockerignore"
            lines = ignore.read_text("utf-8-sig").splitlines() if ignore.exists() else []
            patterns = [line for line in map(str.strip, lines) if line and line[0] != "#"]
            for name in sorted(exclude_paths(str(folder), patterns)):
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


async def build(recipe: Recipe, force: bool, log: logging.Logger) -> Template:
    """The template of `recipe`. One that the node has is built again only with `force`."""
    config = ConnectionConfig()
    headers = {"X-API-Key": config.api_key or ""}
    size = {"cpuCount": recipe.cpus, "memoryMB": recipe.memory_mb, "minFreeDiskMb": recipe.disk_mb}
    # The trial's own time limit bounds all of this.
    async with httpx.AsyncClient(base_url=config.api_url, headers=headers, timeout=None) as api:
        with tempfile.TemporaryFile() as tar:
            context = await asyncio.to_thread(pack, recipe.context, tar)
            file = {"text": recipe.dockerfile, "context": context, "noStart": True}
            name = f"harbor-{hashlib.sha256(json.dumps([file, size]).encode()).hexdigest()[:32]}"
            if force or (await api.get(f"/v2/templates/{name}")).status_code == 404:
                reserved = answer(await api.post("/v3/templates", json={"name": name, **size}))
                template = f"/templates/{reserved['templateID']}"
                link = answer(await api.get(f"{template}/files/{context}"))
                if not link["present"]:
                    answer(await api.put(link["url"], content=chunks(tar)))
                path = f"{template}/builds/{reserved['buildID']}"
                answer(await api.post(f"/v2{path}", json={"dockerfile": file, "force": force}))
                await follow(api, path, log)
        built = answer(await api.get(f"/v2/templates/{name}"))
    return Template(name, built.get("user", "root"), built.get("workdir", "/"))


async def follow(api: httpx.AsyncClient, path: str, log: logging.Logger) -> None:
    offset = 0
    while True:
        status = answer(await api.get(f"{path}/status", params={"logsOffset": offset}))
        for line in status["logs"]:
            log.debug("[build] %s", line)
        offset += len(status["logs"])
        if status["logs"]:
            continue
        if status["status"] == "ready":
            return
        if status["status"] == "error":
            raise SandboxBuildFailedError(status["reason"]["message"])
        await asyncio.sleep(POLL_SECONDS)
