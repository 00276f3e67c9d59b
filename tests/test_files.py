"""Files, watches, tokens and signed URLs."""

import hashlib
import io
import random
import shlex
import tarfile

import pytest
from e2b import (
    FileNotFoundException,
    FilesystemEventType,
    FileType,
    InvalidArgumentException,
    Volume,
)

from lab.census import status
from lab.guest import MIB, create, route, sh

FILES = {
    """ "say" 'so'; name=x """: b"one\r\ntwo\r\n",
    "back\\slash\\\\n\\": b"\xef\xbb\xbfBOM",
    "100% a+b%20c%2F&d=e#f?g": b"\r\n--\r\n--boundary--\r\n\r\n",
    "line\nbreak\r\ttab\x01\x1b": b"",
    "caf\u00e9 cafe\u0301 \u65e5\U0001f600": bytes(range(256)),
    "-$HOME ${PATH} `id` *" + "long" * 40: b"\r",
    "~": b"\x1f\x8b is not gzip",
}
# A multipart file name cannot tell these from a quote and a line break, but a query can.
ESCAPES = {"%22%0A": b"%22"}


def in_guest(sandbox, folder):
    """A folder's files, by a route that no name travels on."""
    sh(sandbox, f"tar -cf /tmp/seen.tar -C {folder} .")
    with tarfile.open(
        fileobj=io.BytesIO(sandbox.files.read("/tmp/seen.tar", format="bytes"))
    ) as tar:
        return {it.name.removeprefix("./"): tar.extractfile(it).read() for it in tar if it.isfile()}


@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=str)
def test_round_trip(sandbox, options):
    content = random.randbytes(MIB + 1)
    written = sandbox.files.write("new folder/ż.bin", io.BytesIO(content), **options)
    assert written.path == "/home/user/new folder/ż.bin"
    assert sandbox.files.read(written.path, format="bytes") == content
    sandbox.files.write(written.path, "short", **options)
    assert sandbox.files.read(written.path) == "short"


@pytest.mark.parametrize("way", ["write", "write_files", "use_octet_stream", "gzip", "url"])
def test_names_and_contents_pass_unchanged(node, sandbox, way):
    files = FILES if way == "write_files" else FILES | ESCAPES
    paths = {f"{way}/{name}": data for name, data in files.items()}
    if way == "write_files":
        sandbox.files.write_files([{"path": path, "data": data} for path, data in paths.items()])
    for path, data in paths.items():
        if way == "url":
            node.http.post(sandbox.upload_url(path), files={"file": data}).raise_for_status()
            assert node.http.get(sandbox.download_url(path)).content == data
            continue
        if way != "write_files":
            sandbox.files.write(path, data, **({} if way == "write" else {way: True}))
        assert sandbox.files.read(path, format="bytes") == data
    assert in_guest(sandbox, way) == files
    assert {entry.name for entry in sandbox.files.list(way)} == set(files)


def test_only_a_tilde_by_itself_is_expanded(sandbox):
    paths = ["~/plain", "~$lock.docx", "$HOME"]
    written = sandbox.files.write_files([{"path": path, "data": ""} for path in paths])
    assert [it.path for it in written] == [f"/home/user/{it.removeprefix('~/')}" for it in paths]


def test_names_and_contents_pass_unchanged_through_the_cli(node, sandbox, tmp_path):
    def cli(verb, *paths):
        node.cli(shlex.join([verb, sandbox.sandbox_id, *map(str, paths)]))

    files, source = FILES | ESCAPES, tmp_path / "source"
    source.mkdir()
    for name, data in files.items():
        (source / name).write_bytes(data)
        cli("upload", source / name, "singly/")
        cli("download", f"singly/{name}", f"{tmp_path}/singly/")
    cli("upload", source, "whole")
    cli("download", "whole", tmp_path / "whole")
    for folder in ("singly", "whole"):
        assert in_guest(sandbox, folder) == files
        assert {path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()} == files


def test_names_and_contents_pass_unchanged_through_a_volume():
    name, data = "".join(FILES | ESCAPES).replace("long", ""), b"".join(FILES.values())
    volume = Volume.create("names")
    writer = create(volume_mounts={"/data": volume})
    volume.write_file(f"/in/{name}", data, mode=0o644, force=True)
    assert in_guest(writer, "/data/in") == {name: data}
    assert volume.read_file(f"/in/{name}", format="bytes") == data
    writer.kill()
    assert Volume.destroy(volume.volume_id)


def test_folders(sandbox):
    files = sandbox.files
    files.write_files([{"path": f"tree/{name}", "data": name} for name in ("b", "a/x", "a/y")])
    assert files.make_dir("tree/c/d")
    assert not files.make_dir("tree/c/d")
    files.rename("tree/a/y", "tree/c/y")
    listed = [entry.path.removeprefix("/home/user/tree/") for entry in files.list("tree", depth=2)]
    assert listed == ["a", "a/x", "b", "c", "c/d", "c/y"]
    info = files.get_info("tree/c/y")
    assert (info.type, info.size, info.mode, info.owner) == (FileType.FILE, 3, 0o644, "user")
    assert sh(sandbox, "cat tree/c/y") == "a/y"
    files.remove("tree")
    assert not files.exists("tree")


def test_the_user_decides_home_and_owner(sandbox):
    path = sandbox.files.write("owned", "x", user="root").path
    assert (path, sandbox.files.get_info(path).owner) == ("/root/owned", "root")


def test_errors(sandbox):
    with pytest.raises(FileNotFoundException, match="absent"):
        sandbox.files.read("absent")
    with pytest.raises(InvalidArgumentException):
        sandbox.files.write("/tmp", "a folder is in the way")


def test_metadata(sandbox):
    sandbox.files.write("tagged", "x", metadata={"origin": "test"})
    sandbox.files.rename("tagged", "moved")
    assert sandbox.files.get_info("moved").metadata == {"origin": "test"}
    sandbox.files.write("moved", "y")
    assert not sandbox.files.get_info("moved").metadata


def test_watch(sandbox):
    sandbox.files.make_dir("watched/inner")
    watch = sandbox.files.watch_dir("watched", recursive=True)
    sandbox.files.write("watched/inner/file", "x")
    sandbox.files.remove("watched/inner/file")
    events = watch.get_new_events()
    watch.stop()
    kinds = FilesystemEventType
    assert {event.name for event in events} == {"inner/file"}
    assert [e.type for e in events] == [kinds.CREATE, kinds.CHMOD, kinds.WRITE, kinds.REMOVE]


def test_envd_needs_the_token_of_its_own_sandbox(node, sandbox):
    def statuses(owner):
        headers = route(sandbox.sandbox_id, 49983)
        if owner:
            info = node.api("GET", f"/sandboxes/{owner.sandbox_id}")
            headers["X-Access-Token"] = info["envdAccessToken"]
        read = node.http.get(f"{node.url}/files?path=/etc/passwd", headers=headers)
        call = node.http.post(f"{node.url}/process.Process/List", headers=headers, json={})
        return read.status_code, call.status_code

    assert statuses(sandbox) == (200, 200)
    assert statuses(None) == (401, 401)
    assert statuses(create()) == (401, 401)


def test_signed_urls_need_no_headers(node, sandbox):
    create().files.write("signed", "another sandbox's")
    upload = sandbox.upload_url("signed", use_signature_expiration=3600)
    assert node.http.post(upload, files={"file": b"content"}).json() == [
        {"name": "signed", "path": "/home/user/signed", "type": "file"}
    ]
    download = sandbox.download_url("signed")
    assert node.http.get(download).text == "content"
    assert node.http.get(download.replace("path=signed", "path=other")).status_code == 401
    assert node.http.post(download, files={"file": b"read only"}).status_code == 401
    expired = node.http.get(sandbox.download_url("signed", use_signature_expiration=-3600))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}


def test_large_files_stream_in_constant_memory(node, host, scale):
    size, sandbox = scale(64, 1024), create()
    node.restart()
    before = int(status(host, node.pid)["VmHWM"].split()[0])
    block, total = random.randbytes(MIB), hashlib.sha256()
    sandbox.files.write("large", (block for _ in range(size)), request_timeout=3600)
    for chunk in sandbox.files.read("large", format="stream", request_timeout=3600):
        total.update(chunk)
    assert total.digest() == hashlib.sha256(block * size).digest()
    assert int(status(host, node.pid)["VmHWM"].split()[0]) - before < 32 * 1024
