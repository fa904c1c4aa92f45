"""Makes text that clients chose safe to show."""

import re

# Text that already has the apostrophe gets another, so that no two texts become one.
_FORMULA = re.compile(r"'*([\t\r]|\s*[=+@-])")


def printable(text: str) -> str:
    """Returns the text with escapes for whatever is hidden, reorders it or steers a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def spreadsheet_text(text: str) -> str:
    """Returns the text, behind an apostrophe if a spreadsheet would take it for a formula."""
    return f"'{text}" if _FORMULA.match(text) else text
