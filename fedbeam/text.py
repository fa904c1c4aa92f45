"""Formats text for people, and makes text that clients chose safe to show."""

import re

# Text that already has the apostrophe gets another, so that no two texts become one.
_FORMULA = re.compile(r"'*([\t\r]|\s*[=+@-])")


def printable(text: str) -> str:
    """Returns the text with each control character or invisible one written as an escape."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def spreadsheet_text(text: str) -> str:
    """Returns the text, behind an apostrophe if a spreadsheet would take it for a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def counted(count: int, noun: str) -> str:
    """Returns text such as "1 round" or "2,000 rounds"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else f"{text[: width - 3]}..."
