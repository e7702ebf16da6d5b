"""Remakes docs/images/report.png from the shipped H200 data: `python scripts/report_screenshot.py`. Needs Chromium."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

IMAGE = Path(__file__).resolve().parents[1] / "docs" / "images" / "report.png"
COMMAND = "compare qwen35-122b --tp 4 --seqlens 32k --backend gdn=fla,flashinfer,flash_qla --gpu h200"
WINDOW = "1040,987"


def browser_command(profile: Path) -> list[str] | None:
    """Headless Chromium that makes no requests of its own; None if there is none on PATH."""
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        return None
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--hide-scrollbars"]
    flags += ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    # Chromium does not start as root with its sandbox on.
    return [program, *flags, f"--user-data-dir={profile}", *(["--no-sandbox"] if os.geteuid() == 0 else [])]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        page, browser = Path(folder, "report.html"), browser_command(Path(folder, "profile"))
        if browser is None:
            sys.exit("there is no chromium on PATH; install it, as with `apt-get install chromium`")
        shipped_only = os.environ | {"LAYERSIM_STORE": os.devnull}
        subprocess.run(
            [sys.executable, "-m", "layersim", *COMMAND.split(), "--html", page], env=shipped_only, check=True
        )
        IMAGE.parent.mkdir(exist_ok=True)
        shot = [f"--window-size={WINDOW}", f"--screenshot={IMAGE}", page.as_uri()]
        subprocess.run([*browser, *shot], capture_output=True, check=True, timeout=120)
    print(f"wrote {IMAGE}, {IMAGE.stat().st_size // 1000} kB")


if __name__ == "__main__":
    main()
