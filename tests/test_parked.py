"""Paused sandboxes, which have no task and take little of the server's memory."""

import sqlite3
from contextlib import closing

import pytest

from lab.census import status
from lab.guest import connect, create, mark, marks

COPY = """
    WITH RECURSIVE copies(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copies WHERE n < ?)
    INSERT INTO sandboxes SELECT printf('copy%017d', n), owner, template_id, layers,
        json_set(record, '$.id', printf('copy%017d', n)), state
    FROM copies, sandboxes WHERE id = ?
"""


def change_catalog(node, statement, *values):
    with node.stopped(), closing(sqlite3.connect(f"{node.data}/catalog.db")) as catalog, catalog:
        catalog.execute(statement, values)


def test_a_paused_sandbox_takes_about_two_kib_of_the_server(node, host, scale):
    if host.engine != "qemu":
        pytest.skip("it edits the catalog, which is out of reach in the test host")

    def private_kib():
        return int(status(host, node.pid)["RssAnon"].split()[0])

    sandbox = create(metadata={"task": "django__django-11099", "rollout": "3"})
    written = mark(sandbox)
    sandbox.pause()
    node.restart()
    before, copies = private_kib(), scale(10_000, 30_000)
    try:
        change_catalog(node, COPY, copies, sandbox.sandbox_id)
        each = (private_kib() - before) / copies
        print(f"{before} KiB before, and {each:.2f} KiB for each")
        assert each < 3
        assert marks(connect(f"copy{copies:017}")) == written
        node.api("DELETE", f"/sandboxes/copy{copies:017}", status=204)
    finally:
        change_catalog(node, "DELETE FROM sandboxes WHERE id LIKE 'copy%'")


def test_a_signed_url_finds_a_paused_sandbox_only_if_that_resumes_by_itself(node):
    urls = []
    for auto_resume in (True, False):
        sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": auto_resume})
        sandbox.files.write("note", "kept")
        urls.append(sandbox.download_url("note"))
        sandbox.pause()
    assert node.http.get(urls[0]).text == "kept"
    refused = node.http.get(urls[1])
    assert (refused.status_code, "running sandbox" in refused.text) == (401, True)
