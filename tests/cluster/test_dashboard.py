"""The dashboard through a gateway."""

import re

import pytest
from playwright.sync_api import expect

from lab.browser import button, chromium, dashboard, link, row, shell, sign_in
from lab.guest import sh
from lab.repository import await_uploads


@pytest.fixture
def page(cluster):
    with chromium() as browser, dashboard(browser, cluster.front.url) as page:
        yield page


@pytest.mark.long("other tests cover the page, and its routes through a gateway")
def test_a_run_on_two_nodes_is_explained_through_a_gateway(cluster, page):
    first, second, _ = cluster.nodes
    ended = first.create(metadata={"run": "watched", "coppice.turns": "on"})
    living = second.create(metadata={"run": "watched"})
    for step in ("one", "two"):
        sh(ended, f"echo {step} >step")
    cluster.front.api("GET", f"/sandboxes/{ended.sandbox_id}/turns")
    await_uploads(first)
    ended.kill()

    sign_in(page, cluster.front.key)
    expect(page.locator("#nodes .ready")).to_have_count(3)
    link(page, "run=watched").click()
    expect(page.locator("#summary")).to_contain_text(re.compile("2 episodes.*1 live.*1 killed"))
    row(page, ended.sandbox_id).click()
    button(page, "Changes of turn 2").click()
    expect(page.locator("#paths")).to_contain_text("modified/home/user/step")
    page.keyboard.press("Escape")
    button(page, "Fork at turn 1").click()
    terminal = shell(page)
    page.keyboard.type("echo step $(cat step)\n")
    expect(terminal).to_contain_text("step one")

    row(page, living.sandbox_id).click()
    expect(page.locator("#facts")).to_contain_text(f"Node{second.name}")
    # The gateway still answers, so only what that node holds is in doubt.
    second.stop("KILL")
    expect(page.locator("#findings")).to_contain_text(re.compile("Node away|machine's fault"))
    expect(page.locator("#nodes .away")).to_have_count(1)
    expect(page.get_by_role("status")).to_be_hidden()
    cluster.front.stop("KILL")
    expect(page.get_by_role("status")).to_contain_text("This data is")
    cluster.mend()
    expect(page.get_by_role("status")).to_be_hidden()
    cluster.front.api("DELETE", f"/sandboxes/{ended.sandbox_id}/turns", status=204)
