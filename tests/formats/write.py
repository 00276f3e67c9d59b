"""Writes a data folder and a record with the build in CARGO_TARGET_DIR, for tests/test_upgrade.py.

Run it once for each release that changes a format, after scripts/seed:

    scripts/isolated env PYTHONPATH=tests target/venv/bin/python tests/formats/write.py FOLDER
"""

import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from e2b import Volume

from lab import images
from lab.guest import create, sh
from lab.machine import machine
from lab.node import Node
from lab.util import until


def query(node: Node, statement: str, *values: str) -> Any:
    with closing(sqlite3.connect(f"{node.data}/catalog.db")) as catalog:
        return catalog.execute(statement, values).fetchone()[0]


def fill(node: Node) -> str:
    """Returns the record of a sandbox that was paused with its memory."""
    tiny = images.layer({"image": b"image\n"})
    image = images.publish(node.host, "tiny", tiny, Env=["FROM_IMAGE=1"])
    # A volume's files are reached through `base`, and the real one is too large to keep.
    for name in ("tiny", "base"):
        node.cli(f"pull {image} --name {name} --cpus 1 --memory 256 --disk 128")
    node.cli("key create old --max-sandboxes 3")
    Volume.create("old").write_file("/note", "volume")
    options: dict[str, Any] = {
        "metadata": {"kept": "yes"},
        "envs": {"FROM_CREATE": "2"},
        "network": {"allow_out": ["a.test"], "deny_out": ["0.0.0.0/0"]},
    }

    mounts: dict[str, Any] = {"/data:ro": "old"}
    ended = create("tiny", volume_mounts=mounts, **options)
    ended.pause()
    record = query(node, "SELECT record FROM sandboxes WHERE id = ?", ended.sandbox_id)
    ended.kill()

    source = create("tiny", **options)
    sh(source, "echo snapshot >~/note")
    disk_only = {"name": "kept", "memory": False}
    node.api("POST", f"/sandboxes/{source.sandbox_id}/snapshots", disk_only, status=201)
    source.kill()
    paused = create("tiny", volume_mounts=mounts, **options)
    sh(paused, "echo paused >~/note")
    node.api("POST", f"/sandboxes/{paused.sandbox_id}/pause", {"memory": False}, status=204)

    # Saved memory is large, and is bound to a CPU and to assets, so none of it may stay.
    node.cli("template rm tiny base")
    node.cli("gc --unused-for 0")
    pushed = f"{images.REGISTRY}/pushed"
    node.cli(f"image push kept {pushed}")
    node.cli(f"image convert {image} {pushed}")

    def is_small() -> bool:
        node.cli("gc")
        return not node.host.run(f"cd {node.data} && find layers store -size +1024k")

    until("the templates' memory to be freed", is_small)
    return json.dumps(json.loads(record), indent=4) + "\n"


def main(out: Path) -> None:
    with machine("qemu") as host, images.registry(host, is_private=False):
        node = Node(host, "old")
        host.run(f"mkdir {node.data} && ln -s {host.home}/seed/assets {node.data}/assets")
        node.more = ("--cache-size 1G", "")
        node.start()
        record = fill(node)
        node.cli("drain")
        node.await_exit()
        # The layers are in the repository `store`, so the cache of them is left out.
        archive = out.resolve() / f"{query(node, 'PRAGMA user_version')}.tar.gz"
        host.run(f"cd {node.data} && tar czf {archive} catalog.db* store")
        (out / f"record-{json.loads(record)['version']}.json").write_text(record)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
