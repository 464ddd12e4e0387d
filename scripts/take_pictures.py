"""Make the docs' pictures of the terminal report and of the page, from real runs.

python scripts/take_pictures.py
"""

import contextlib
import io
import os
import pty
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from rich.console import Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

ROOT = Path(__file__).parents[1]
IMAGES = ROOT / "docs" / "images"
EXAMPLE = "examples/translation.py"
FOUND_AN_ERROR = 66
SCREEN = """<meta charset="utf-8"><pre style="display: inline-block; margin: 0; padding: 18px;
font: 14px/1.35 monospace; color: {foreground}; background: {background}">{code}</pre>"""


def run_in_terminal(*arguments, status=FOUND_AN_ERROR):
    """What `torchsan run ARGUMENTS` shows in a terminal, colours included."""
    reader, writer = pty.openpty()
    command = [sys.executable, "-m", "torchsan", "run", *map(str, arguments)]
    colours = {**os.environ, "TERM": "xterm", "NO_COLOR": ""}
    process = subprocess.Popen(command, cwd=ROOT, env=colours, stdout=writer, stderr=writer)
    os.close(writer)
    shown = b""
    with contextlib.suppress(OSError):  # How Linux tells that the other end is closed.
        while block := os.read(reader, 1 << 16):
            shown += block
    output = shown.decode().replace("\r\n", "\n").rstrip()
    if process.wait() != status:
        raise SystemExit(f"{output}\nthe example ended with status {process.returncode}")
    return output


def as_html(output):
    console = Console(file=io.StringIO(), record=True, soft_wrap=True)
    console.print(Text.from_ansi(output))
    return console.export_html(theme=MONOKAI, code_format=SCREEN, inline_styles=True)


def main():
    chromium = shutil.which("chromium") or sys.exit("chromium is not on the PATH")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        report = Path(folder, "report.html")
        output = run_in_terminal("--report", report, EXAMPLE)
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1400, "height": 400})
        page.set_content(as_html(f"$ torchsan run {EXAMPLE}\n{output}"))
        page.locator("pre").screenshot(path=IMAGES / "terminal.png")
        page.set_viewport_size({"width": 900, "height": 400})
        page.goto(report.as_uri())
        page.locator("article").screenshot(path=IMAGES / "page.png")
        run_in_terminal("--report", report, EXAMPLE, "--drop-empty", "--truncate", status=0)
        page.goto(report.as_uri())
        page.locator(".health").screenshot(path=IMAGES / "training.png")


if __name__ == "__main__":
    main()
