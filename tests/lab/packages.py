"""The package `pebble` for each package manager, in a release from before DATE and one after."""

import base64
import bz2
import gzip
import hashlib
import io
import json
import tarfile
import zipfile
from datetime import datetime

from .mirror import FILES, URL, Mirror
from .util import call

DATE = "2024-03-01"
OLD, NEW = "1.0.0", "2.0.0"
PUBLISHED = {OLD: "2024-01-01T00:00:00Z", NEW: "2024-06-01T00:00:00Z"}
# An archive that is served from the snapshots, and that has today's packages itself.
APT_SNAPSHOT = f"mirror.test/debian={URL}/snapshots/{{date}}"
GO_MODULE = "mirror.test/pebble"


def sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def tar_of(files: dict[str, str]) -> bytes:
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            tar.addfile(entry, io.BytesIO(text.encode()))
    return archive.getvalue()


def zip_of(files: dict[str, str]) -> bytes:
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as out:
        for name, text in files.items():
            out.writestr(name, text)
    return archive.getvalue()


def pypi(site: Mirror) -> None:
    """Its files are on another host, as PyPI's are."""
    files, links = [], ""
    for version, at in PUBLISHED.items():
        info, name = f"pebble-{version}.dist-info", f"pebble-{version}-py3-none-any.whl"
        wheel = zip_of(
            {
                "pebble.py": f"print('{version}')",
                f"{info}/METADATA": f"Metadata-Version: 2.1\nName: pebble\nVersion: {version}\n",
                f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
                f"{info}/RECORD": "pebble.py,,\n"
                + "".join(f"{info}/{it},,\n" for it in ("METADATA", "WHEEL", "RECORD")),
            }
        )
        site.put(f"packages/{name}", wheel)
        site.put(f"packages/pebble-{version}.tar.gz", tar_of({"PKG-INFO": version}))
        url, hashes = f"https://{FILES}/packages/{name}", {"sha256": sha256(wheel)}
        files.append({"filename": name, "url": url, "hashes": hashes, "upload-time": at})
        links += f'<a href="{url}">{name}</a>'
    page = {"meta": {"api-version": "1.1"}, "name": "pebble", "versions": [OLD, NEW]}
    site.put("simple/pebble/index.json", json.dumps({**page, "files": files}))
    site.put("simple/pebble/index.html", links)
    site.put("simple/undated/index.html", links)


def npm(site: Mirror) -> None:
    versions = {}
    for version in PUBLISHED:
        manifest = {"name": "pebble", "version": version}
        tar = tar_of({"package/package.json": json.dumps(manifest)})
        path = f"npm/pebble/-/pebble-{version}.tgz"
        site.put(path, tar)
        integrity = "sha512-" + base64.b64encode(hashlib.sha512(tar).digest()).decode()
        versions[version] = {
            **manifest,
            "dist": {"tarball": f"{URL}/{path}", "integrity": integrity},
        }
        for name in (version, "latest"):
            site.put(f"npm/pebble/{name}", json.dumps(versions[version]))
    package = {"name": "pebble", "dist-tags": {"latest": NEW}, "time": PUBLISHED}
    site.put("npm/pebble/index.json", json.dumps({**package, "versions": versions}))


def crates(site: Mirror) -> None:
    lines = []
    for version, at in PUBLISHED.items():
        manifest = f'[package]\nname = "pebble"\nversion = "{version}"\n'
        top = f"pebble-{version}"
        crate = tar_of({f"{top}/Cargo.toml": manifest, f"{top}/src/lib.rs": ""})
        site.put(f"cargo/crates/pebble/{version}/download", crate)
        line = {"name": "pebble", "vers": version, "deps": [], "features": {}, "yanked": False}
        lines.append(json.dumps({**line, "cksum": sha256(crate), "pubtime": at}))
    site.put("cargo/config.json", json.dumps({"dl": f"{URL}/cargo/crates"}))
    site.put("cargo/pe/bb/pebble", "\n".join(lines))


def go(site: Mirror) -> None:
    """Go takes a second major version for another module, so its later release is 1.2.0."""
    manifest = f"module {GO_MODULE}\n"
    for version, at in zip(("v1.0.0", "v1.2.0"), PUBLISHED.values(), strict=True):
        stem, info = f"go/{GO_MODULE}/@v/{version}", json.dumps({"Version": version, "Time": at})
        site.put(f"{stem}.info", info)
        site.put(f"{stem}.mod", manifest)
        site.put(f"{stem}.zip", zip_of({f"{GO_MODULE}@{version}/go.mod": manifest}))
        site.put(f"go/{GO_MODULE}/@latest", info)
    site.put(f"go/{GO_MODULE}/@v/list", "v1.0.0\nv1.2.0\n")


def conda(site: Mirror) -> None:
    packages, zipped = {}, {}
    for version, at in PUBLISHED.items():
        built = int(datetime.fromisoformat(at).timestamp() * 1000)
        index = {"name": "pebble", "version": version, "build": "0", "build_number": 0}
        index |= {"noarch": "generic", "subdir": "noarch", "depends": [], "timestamp": built}
        files = {"info/index.json": json.dumps(index), "info/files": "pebble\n", "pebble": version}
        name, package = f"pebble-{version}-0.tar.bz2", bz2.compress(gzip.decompress(tar_of(files)))
        packages[name] = index | {"size": len(package), "sha256": sha256(package)}
        site.put(f"conda/noarch/{name}", package)
        # Only downloaded, and never installed.
        name, package = f"boulder-{version}-0.conda", zip_of({"metadata.json": "{}"})
        zipped[name] = index | {"name": "boulder", "size": len(package), "sha256": sha256(package)}
        site.put(f"conda/noarch/{name}", package)
    repodata = {"packages": packages, "packages.conda": zipped}
    site.put("conda/noarch/repodata.json", json.dumps(repodata))


def apt(site: Mirror) -> None:
    """The snapshot's index has expired, as a real one of security updates has."""
    for version, archive in ((OLD, "snapshots/20240301T235959Z"), (NEW, "debian")):
        control = f"Package: pebble\nVersion: {version}\nArchitecture: all\nDescription: pebble\n"
        source, name = site.folder / f"deb-{version}", f"pool/pebble_{version}_all.deb"
        (source / "DEBIAN").mkdir(parents=True)
        (source / "DEBIAN/control").write_text(control + "Maintainer: lab\n")
        call("dpkg-deb", "--build", source)
        deb = source.with_name(f"{source.name}.deb").read_bytes()
        index = f"{control}Filename: {name}\nSize: {len(deb)}\nSHA256: {sha256(deb)}\n".encode()
        release = "Date: Fri, 01 Mar 2024 00:00:00 UTC\n"
        if version == OLD:
            release += "Valid-Until: Fri, 08 Mar 2024 00:00:00 UTC\n"
        site.put(f"{archive}/{name}", deb)
        site.put(f"{archive}/Packages", index)
        site.put(
            f"{archive}/Release", f"{release}SHA256:\n {sha256(index)} {len(index)} Packages\n"
        )


def publish(site: Mirror) -> None:
    for add in (pypi, npm, crates, go, conda, apt):
        add(site)
