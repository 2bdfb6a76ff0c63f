"""Finding a Chromium. As a script, it exits with 1 if there is none."""

import os
import shutil
import sys
from pathlib import Path

from playwright.sync_api import Playwright, sync_playwright


def find_chromium(playwright: Playwright) -> str | None:
    if named := os.environ.get("CHROMIUM"):
        return named  # if that is wrong, starting it says so
    own = playwright.chromium.executable_path
    installed = shutil.which("chromium-headless-shell") or shutil.which("chromium")  # the first is much the quicker
    return installed or (own if Path(own).exists() else None)


if __name__ == "__main__":
    with sync_playwright() as playwright:
        found = find_chromium(playwright)
    sys.exit(not found)
