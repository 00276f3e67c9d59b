"""The dashboard in Chromium."""

from collections.abc import Iterator
from contextlib import contextmanager

from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

from .util import PATIENCE, program

NOTE_VIOLATIONS = """
    addEventListener("securitypolicyviolation", (it) => {
        throw new Error(`the policy's ${it.violatedDirective} refused ${it.blockedURI}`);
    });
"""
expect.set_options(timeout=PATIENCE * 1000)


@contextmanager
def chromium() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@contextmanager
def dashboard(browser: Browser, url: str) -> Iterator[Page]:
    """Signed out. No script on it may fail, and nothing may break its content security policy."""
    with browser.new_page(viewport={"width": 1400, "height": 860}) as page:
        page.set_default_timeout(PATIENCE * 1000)
        errors: list[Exception] = []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: dialog.accept())
        page.add_init_script(NOTE_VIOLATIONS)
        page.goto(f"{url}/dashboard")
        yield page
    assert not errors, errors


def sign_in(page: Page, key: str, place: str = "") -> None:
    """`place` is what follows the `#` of a link."""
    visit(page, place)
    page.get_by_label("API key").fill(key)
    button(page, "Sign in").click()


def visit(page: Page, place: str) -> None:
    page.goto(f"{page.url.partition('#')[0]}#{place}")


def button(page: Page, name: str) -> Locator:
    return page.get_by_role("button", name=name, exact=True)


def link(page: Page, name: str) -> Locator:
    return page.get_by_role("link", name=name, exact=True)


def row(page: Page, sandbox_id: str, within: str = "#rows") -> Locator:
    return page.locator(f"{within} [data-key='{sandbox_id}']")


def shell(page: Page) -> Locator:
    """The terminal's lines, once it has a prompt."""
    lines = page.locator("#terminal .xterm-rows")
    expect(lines).to_contain_text("$")
    return lines
