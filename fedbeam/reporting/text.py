"""Makes text that devices chose safe to show."""


def printable(text: str) -> str:
    """Spells out what would hide, turn the text around, or be obeyed by a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
