"""The dashboard, in Chromium. Screenshots go to target/lab/logs."""

import re
import sqlite3
from contextlib import closing

import pytest
from e2b import CommandExitException
from playwright.sync_api import expect, sync_playwright

from lab import outside
from lab.guest import create, fork, sh
from lab.util import LOGS, PATIENCE, program, until

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def page(browser, node):
    """Signed out. No script on it may fail."""
    with browser.new_page(viewport={"width": 1400, "height": 800}) as page:
        page.set_default_timeout(PATIENCE * 1000)
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{node.url}/dashboard")
        yield page
    assert not errors


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Sign in").click()


def row(page, sandbox_id):
    return page.locator(f"#rows [data-id='{sandbox_id}']")


def test_a_key_sees_its_own_and_text_stays_text(node, page):
    theirs = create()
    key = node.cli_json("key create viewer")["key"]
    own = create(api_key=key, metadata={MARKUP: MARKUP})
    sh(own, f"echo '{MARKUP}'")
    sign_in(page, "e2b_wrong")
    expect(page.get_by_role("alert")).to_contain_text("key")
    expect(page.locator("main")).to_be_hidden()

    sign_in(page, key)
    expect(page.locator("#count")).to_have_text("1 in all")
    expect(row(page, theirs.sandbox_id)).to_have_count(0)
    page.get_by_role("button", name="Sign out").click()

    # The node's own key sees every key's, and can kill them even once that key is revoked.
    node.cli("key revoke viewer")
    sign_in(page, node.key)
    row(page, own.sandbox_id).click()
    for place in ("#rows", "#facts", "#commands"):
        expect(page.locator(place)).to_contain_text(MARKUP)
    expect(page.locator("main img, section b")).to_have_count(0)
    page.on("dialog", lambda dialog: dialog.accept())
    page.locator("#kill").click()
    expect(page.locator("#facts")).to_contain_text("ended: killed")
    assert not own.is_running()


def test_an_operator_watches_and_acts(node, host, page):
    source = create(metadata={"task": "fix-parser", "step": "1200"})
    sh(source, "git init -q parser && cd parser && echo 'import re' >parser.py")
    children = fork(source, 3)
    (grandchild,) = fork(children[1], 1)
    sign_in(page, node.key)
    expect(page.locator("#nodes")).to_contain_text(re.compile(r"Allocated5.0 GiB.*Used"))
    expect(row(page, grandchild.sandbox_id)).to_contain_text(f"  └ {grandchild.sandbox_id}")
    assert page.locator("#rows button").count() == 5

    child = children[0].sandbox_id
    row(page, child).click()
    for button, state in [("pause", "paused"), ("resume", "running"), ("pause", "paused")]:
        page.locator(f"#{button}").click()
        expect(row(page, child)).to_contain_text(state)
        assert node.states()[child] == state
    row(page, source.sandbox_id).click()
    expect(page.locator("#chosen")).to_have_text(source.sandbox_id)
    page.locator("#fork").click()
    expect(page.locator("#count")).to_have_text("6 in all")

    with pytest.raises(CommandExitException):
        sh(source, "python3 -m unittest parser_test")
    page.locator("#open-terminal").click()
    terminal = page.get_by_label("Terminal")
    expect(terminal).to_contain_text("$")
    page.keyboard.type("ls -a parser; echo $((6 * 8")
    page.keyboard.press("Backspace")
    page.keyboard.type("7)) | tee answer\n")
    expect(terminal).to_contain_text(re.compile(r"parser\.py\s+42"))
    until("the file", lambda: source.files.read("answer") == "42\n")
    expect(page.locator("#commands")).to_contain_text("unittest")
    page.screenshot(path=LOGS / f"{host.engine}-dashboard.png")
    page.keyboard.type(f"echo '{MARKUP}'; exit\n")
    expect(terminal).to_contain_text("the shell has ended")
    expect(terminal.locator("img, b")).to_have_count(0)

    page.get_by_role("link", name="Latency").click()
    expect(page.locator("#stages")).to_contain_text(re.compile(r"envd.*fork", re.DOTALL))
    page.screenshot(path=LOGS / f"{host.engine}-dashboard-latency.png")


@pytest.mark.usefixtures("building")
def test_a_build_log(node, host, page, tmp_path):
    # The node refuses that address before it boots anything.
    text = f"FROM base\nENV A='{MARKUP}'\nADD http://{outside.PRIVATE[0]}/file /\n"
    (tmp_path / "Dockerfile").write_text(text)
    assert node.try_cli(f"build {tmp_path} --name watched").status
    sign_in(page, node.key)
    page.get_by_role("link", name="Builds").click()
    page.get_by_role("button", name="watched").click()
    expect(page.locator("#build-log")).to_contain_text(f"ENV A='{MARKUP}'")
    expect(page.locator("#build-list tr", has_text="watched")).to_contain_text("error")
    page.screenshot(path=LOGS / f"{host.engine}-dashboard-builds.png")


def test_ten_thousand_sandboxes_take_a_screenful_of_elements(node, host, page):
    """They are copies of one paused sandbox's row in the catalog."""
    if host.engine != "qemu":
        pytest.skip("the test host's catalog is out of reach")

    def edit(statement, rows):
        with node.stopped(), closing(sqlite3.connect(f"{node.data}/catalog.db")) as catalog:
            catalog.executemany(statement, rows)
            catalog.commit()

    first = create()
    first.pause()
    copy = """
        INSERT INTO sandboxes SELECT ?1, owner, template_id, layers,
            json_set(record, '$.id', ?1, '$.parent', ?2), x'' FROM sandboxes WHERE id = ?3
    """
    names = [first.sandbox_id, *(f"copy{number:016}" for number in range(1, 10_000))]
    edit(copy, [(names[n], names[n // 16], names[0]) for n in range(1, len(names))])
    try:
        sign_in(page, node.key)
        expect(page.locator("#count")).to_have_text("10,000 in all")
        page.get_by_label("Fork tree").uncheck()
        page.locator("#scroller").evaluate("it => it.scrollTop = it.scrollHeight")
        last = page.locator("#rows button[style*='top: 279972px']")
        expect(last).to_be_in_viewport()
        assert page.locator("*").count() < 600
        page.get_by_label("Filter").fill(names[7777])
        expect(page.locator("#count")).to_have_text("1 of 10,000")
        expect(row(page, names[7777])).to_be_in_viewport()
    finally:
        edit("DELETE FROM sandboxes WHERE id LIKE ?", [("copy0%",)])
