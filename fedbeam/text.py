"""Makes text that clients chose safe to show."""


def printable(text: str) -> str:
    """Returns the text with escapes for whatever is hidden, reorders it or steers a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
