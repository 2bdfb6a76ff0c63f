#!/usr/bin/env python3
"""Refreshes gateway/web/static/vendor from the packages pinned in gateway/web/vendor.json. It needs npm."""

import argparse
import base64
import hashlib
import json
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

WEB = Path(__file__).resolve().parents[1] / "gateway/web"
PINS, VENDOR = WEB / "vendor.json", WEB / "static/vendor"


def download(spec: str, folder: Path) -> tuple[Path, str]:
    """The archive and its version, from whichever registry npm is set to use."""
    command = ["npm", "pack", spec, "--json", "--ignore-scripts", "--pack-destination", str(folder)]
    (packed,) = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)
    return folder / packed["filename"], packed["version"]


def unpack(archive: Path, pin: dict[str, Any], target: Path) -> None:
    with tarfile.open(archive) as package:
        for source, name in pin["files"].items():
            member = package.extractfile(f"package/{source}")
            assert member is not None
            content = member.read()
            if source == "icon-nodes.json":  # a megabyte, of which we draw a few
                every = json.loads(content)
                rows = "".join(f"  {json.dumps(icon)}: {json.dumps(every[icon])},\n" for icon in pin["icons"])
                content = f"export default {{\n{rows}}};\n".encode()
            elif name.endswith(".js"):  # the maps are not shipped, and a browser's tools would ask for them
                content = re.sub(rb"(?m)^//# sourceMappingURL=.*\n?", b"", content)
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).write_bytes(content)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--upgrade", action="store_true", help="take the latest releases, and pin those")
    upgrades = parser.parse_args().upgrade
    if not shutil.which("npm"):
        sys.exit("error: This needs npm. Install Node.js.")
    pins = json.loads(PINS.read_text())
    with tempfile.TemporaryDirectory() as scratch:
        fresh = Path(scratch, "vendor")
        for name, pin in pins.items():
            archive, version = download(f"{name}@{'latest' if upgrades else pin['version']}", Path(scratch))
            integrity = f"sha512-{base64.b64encode(hashlib.sha512(archive.read_bytes()).digest()).decode()}"
            if version == pin.get("version") and integrity != pin["integrity"]:
                sys.exit(f"error: {name} {version} is not the archive that was pinned. Nothing has been changed.")
            pins[name] = {"version": "", "integrity": ""} | pin | {"version": version, "integrity": integrity}
            unpack(archive, pin, fresh)
            print(name, version)
        shutil.rmtree(VENDOR, ignore_errors=True)
        shutil.copytree(fresh, VENDOR)
    PINS.write_text(json.dumps(pins, indent=2) + "\n")


if __name__ == "__main__":
    main()
