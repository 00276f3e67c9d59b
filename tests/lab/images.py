"""Small OCI images, and a real registry on a host's loopback."""

import gzip
import hashlib
import io
import json
import platform
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .host import Host
from .util import asset, call, program, until

MEDIA = "application/vnd.oci.image"
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
REGISTRY_PORT = 5000
REGISTRY = f"127.0.0.1:{REGISTRY_PORT}"
USERNAME, PASSWORD = "lab", "lab-password"


def layer(
    files: dict[str, bytes],
    links: dict[str, str] | None = None,
    xattrs: dict[str, str] | None = None,
) -> bytes:
    """A tar of executable files, each with `xattrs`, and symbolic links."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o755
            entry.pax_headers = {
                f"SCHILY.xattr.{key}": text for key, text in (xattrs or {}).items()
            }
            tar.addfile(entry, io.BytesIO(content))
        for name, target in (links or {}).items():
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = tarfile.SYMTYPE, target
            tar.addfile(entry)
    return archive.getvalue()


def busybox_layer(files: dict[str, bytes]) -> bytes:
    """A static BusyBox and `files`: no bash, no C library and no accounts."""
    applets = set(call("busybox", "--list").decode().split()) - {"busybox"}
    links = {f"bin/{applet}": "busybox" for applet in sorted(applets)}
    return layer({"bin/busybox": program("busybox").read_bytes(), **files}, links)


def digest(content: bytes) -> str:
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Layout:
    """An OCI image layout."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._tags: list[dict[str, Any]] = []
        (folder / "blobs/sha256").mkdir(parents=True)
        (folder / "oci-layout").write_text('{"imageLayoutVersion": "1.0.0"}')

    def path(self, descriptor: dict[str, Any]) -> Path:
        return self.folder / "blobs" / str(descriptor["digest"]).replace(":", "/")

    def _blob(self, kind: str, content: bytes) -> dict[str, Any]:
        blob = {"mediaType": f"{MEDIA}.{kind}", "digest": digest(content), "size": len(content)}
        self.path(blob).write_bytes(content)
        return blob

    def _document(self, kind: str, **fields: Any) -> dict[str, Any]:
        document = {"schemaVersion": 2, "mediaType": f"{MEDIA}.{kind}", **fields}
        return self._blob(kind, json.dumps(document).encode())

    def layer_blob(self, tar: bytes) -> dict[str, Any]:
        return self._blob("layer.v1.tar+gzip", gzip.compress(tar, 1, mtime=0))

    def image(
        self,
        layers: list[bytes],
        architecture: str = ARCHITECTURE,
        diff_ids: list[str] | None = None,
        **config: Any,
    ) -> dict[str, Any]:
        runs_on = {"architecture": architecture, "os": "linux"}
        rootfs = {"type": "layers", "diff_ids": diff_ids or [digest(tar) for tar in layers]}
        document = json.dumps({**runs_on, "config": config, "rootfs": rootfs}).encode()
        manifest = self._document(
            "manifest.v1+json",
            config=self._blob("config.v1+json", document),
            layers=[self.layer_blob(tar) for tar in layers],
        )
        return {**manifest, "platform": runs_on}

    def index(self, *images: dict[str, Any]) -> dict[str, Any]:
        return self._document("index.v1+json", manifests=images)

    def tag(self, name: str, target: dict[str, Any]) -> str:
        """Returns the reference by which skopeo and Coppice know it."""
        self._tags.append({**target, "annotations": {"org.opencontainers.image.ref.name": name}})
        index = {"schemaVersion": 2, "manifests": self._tags}
        (self.folder / "index.json").write_text(json.dumps(index))
        return f"oci:{self.folder}:{name}"


def skopeo_copy(*arguments: str) -> None:
    call("skopeo", "--insecure-policy", "copy", "--quiet", *arguments)


def push(host: Host, source: str, name: str, port: int = REGISTRY_PORT) -> str:
    """Returns the reference by which a node on `host` can pull it."""
    target = f"docker://{host.address}:{port}/{name}"
    login = f"--dest-creds={USERNAME}:{PASSWORD}"
    skopeo_copy("--all", "--dest-tls-verify=false", login, source, target)
    return f"127.0.0.1:{port}/{name}"


@contextmanager
def registry(host: Host, is_private: bool = True, port: int = REGISTRY_PORT) -> Iterator[None]:
    """Runs docker-registry on `host`. A private one asks for USERNAME and PASSWORD."""
    folder = f"{host.home}/registry-{port}"
    config: dict[str, Any] = {
        "version": "0.1",
        "storage": {"filesystem": {"rootdirectory": f"{folder}/storage"}},
        "http": {"addr": f"0.0.0.0:{port}"},
    }
    if is_private:
        config["auth"] = {"htpasswd": {"realm": "lab", "path": f"{folder}/htpasswd"}}
    host.put(f"{folder}/htpasswd", call("htpasswd", "-Bbn", USERNAME, PASSWORD))
    host.put(f"{folder}/config.yml", json.dumps(config).encode())
    serve = f"docker-registry serve {folder}/config.yml"
    pid = host.spawn(f"env OTEL_TRACES_EXPORTER=none {serve}", f"{folder}/log")
    try:
        until("the registry", lambda: f":{port} " in host.run("netstat -ltn"))
        yield
    finally:
        host.run(f"kill {pid}")
        until("the registry to end", lambda: not host.alive(pid))


def publish(host: Host, name: str, *layers: bytes, port: int = REGISTRY_PORT, **config: Any) -> str:
    """Pushes a new image to the registry on `host`, and returns its reference there."""
    with tempfile.TemporaryDirectory(dir=host.scratch) as folder:
        layout = Layout(Path(folder))
        return push(host, layout.tag("only", layout.image(list(layers), **config)), name, port)


def debian_layer() -> bytes:
    """The root file system of `base`."""
    path = asset("debian", "rootfs")
    assert path
    return path.read_bytes()
