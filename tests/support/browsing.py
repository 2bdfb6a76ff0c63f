"""The web page in a real browser, and a cluster of real processes for it to talk to."""

import json
import re
from pathlib import Path
from typing import Any, Self

from axe_playwright_python.base import AXE_SCRIPT
from playwright.sync_api import Locator, Page, expect

from tests.support.mimic import BACKEND
from tests.support.operating import Site
from tests.support.processes import Command, wait_for

API_KEY = "the-api-key"
HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script>"
HOSTILE_MODEL = f"model {HOSTILE}"


class WebSite(Site):
    def add_mimic(self, name: str, model: str, *flags: object, **settings: str) -> Command:
        env = {f"MIMIC_{name.upper()}": value for name, value in (settings | {"gates": str(self.folder)}).items()}
        return self.join(name, "--model-names", model, *flags, backend=BACKEND, env=env)

    def open_gate(self, name: str) -> None:
        (self.folder / name).touch()


def printed_link(command: Command) -> str:
    return re.search(r"http\S+#sign-in=\w+", command.until_output("#sign-in=").output)[0]


class Tab:
    """It notes every request, and every complaint of the browser's but those that `expected` matches."""

    def __init__(self, page: Page, downloads: Path | None = None) -> None:
        self.page = page
        self._downloads = downloads
        self.expected: list[str] = []
        self.addresses: list[str] = []
        self._complaints: list[str] = []
        page.on("request", lambda request: self.addresses.append(request.url))
        page.on("console", lambda line: line.type == "error" and self._complaints.append(line.text))
        page.on("pageerror", lambda error: self._complaints.append(error.stack or error.message))
        page.on("dialog", lambda dialog: (self._complaints.append(f"A script ran: {dialog.message}"), dialog.dismiss()))
        self.message = page.get_by_role("textbox", name="Message", exact=True)
        self.replies = page.locator(".reply:visible")
        self.reply = self.replies.last
        self.answer = self.reply.locator("> .markdown")
        self.dialog = page.get_by_role("dialog")
        self.alert = page.get_by_role("alert")
        self.toast = page.locator(".toast")
        self.conversations = page.get_by_role("navigation", name="Conversations").get_by_role("link")

    @property
    def complaints(self) -> list[str]:
        return [line for line in self._complaints if not any(part in line for part in self.expected)]

    def open(self, address: str, **remembered: object) -> Self:
        """What is `remembered` is stored only the first time, so a reload finds what the page has made of it."""
        stored = {f"muster.v1.{name.replace('_', '-')}": json.dumps(value) for name, value in remembered.items()}
        self.page.add_init_script(
            f"if (location.host && !localStorage.length) Object.assign(localStorage, {json.dumps(stored)})"
        )
        self.page.goto(address)
        return self

    def button(self, name: str, within: Locator | None = None) -> Locator:
        return (within or self.page).get_by_role("button", name=name, exact=True)

    def link(self, name: str) -> Locator:
        return self.page.get_by_role("link", name=name, exact=True)

    def heading(self, name: str) -> Locator:
        return self.page.get_by_role("heading", name=name, exact=True)

    def section(self, name: str) -> Locator:
        return self.page.get_by_role("region", name=name, exact=True)

    def card(self, name: str) -> Locator:
        return self.page.get_by_role("article", name=name, exact=True)

    def pick(self, model: str, label: str = "Model") -> None:
        self.page.get_by_role("combobox", name=label, exact=True).select_option(model)

    def new_chat(self) -> None:
        """The page follows its address a moment after the click."""
        self.link("New chat").click()
        expect(self.heading("What is on your mind?")).to_be_visible()

    def send(self, text: str) -> None:
        # At one go, as a paste does: `fill` takes seconds over a thousand lines.
        self.message.evaluate("(box, text) => { box.value = text; box.dispatchEvent(new Event('input')); }", text)
        self.button("Send").click()

    def ask(self, text: str) -> Locator:
        """The answer, once it is whole."""
        before = self.replies.count()
        self.send(text)
        expect(self.replies.nth(before)).to_have_attribute("aria-busy", "false")
        return self.answer

    def request_seen(self) -> dict[str, Any]:
        """What reaches the worker with the next message."""
        return json.loads(self.ask("/request").locator("pre").inner_text())

    def fill_dialog(self, action: str, fields: dict[str, str]) -> None:
        for label, value in fields.items():
            self.dialog.get_by_label(re.compile(f"^{label}")).first.fill(value)
        self.button(action, self.dialog).click()

    def downloaded(self, opener: Locator) -> Path:
        if folder := self._downloads:
            before = set(folder.iterdir())
            opener.click()

            def saved() -> list[Path]:
                new = set(folder.iterdir()) - before
                return [path for path in new if path.suffix != ".part" and path.stat().st_size]

            wait_for(saved)
            return saved()[0]
        with self.page.expect_download() as download:
            opener.click()
        return download.value.path()

    def imported(self, content: bytes) -> Locator:
        """Imports a file of conversations, and returns what the page says to that."""
        self.button("Export or import conversations").click()
        with self.page.expect_file_chooser() as chooser:
            self.page.get_by_role("menuitem", name="Import").click()
        chooser.value.set_files({"name": "chats.json", "mimeType": "application/json", "buffer": content})
        return self.toast

    def exported_all(self) -> dict[str, Any]:
        self.button("Export or import conversations").click()
        return json.loads(self.downloaded(self.page.get_by_role("menuitem", name="Export all as JSON")).read_text())

    def clipboard(self) -> str:
        return self.page.evaluate("navigator.clipboard.readText()")

    def check_accessibility(self) -> None:
        if not self.page.evaluate("'axe' in window"):
            self.page.evaluate(AXE_SCRIPT)
        found = self.page.evaluate("axe.run({resultTypes: ['violations'], preload: false}).then(r => r.violations)")
        grave = [each for each in found if each["impact"] in ("serious", "critical")]
        faults = [(each["id"], node["html"], node["failureSummary"]) for each in grave for node in each["nodes"]]
        assert not faults, faults

    def check_fit(self) -> None:
        """Nothing sticks out of the window, but within what scrolls sideways."""
        script = """[...document.querySelectorAll("main *, dialog *")]
            .filter((each) => !each.closest("pre *, .markdown table *, .math *"))
            .filter((each) => each.getBoundingClientRect().right > innerWidth + 1)
            .map((each) => each.outerHTML.slice(0, 100))"""
        assert not (outside := self.page.evaluate(script)), outside
