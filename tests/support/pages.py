"""The manual's pages, and their examples."""

import pathlib
import re

ROOT = pathlib.Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), ROOT / "deploy" / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    """Each fenced block, with its language."""
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)
