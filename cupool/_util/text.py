"""Names from a file, made safe to show. They stay text: no terminal or spreadsheet acts on them."""

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def printable(text: str, longest: int | None = None) -> str:
    """Spell out control characters, and shorten the middle of text longer than `longest`."""
    if longest is not None and len(text) > longest:
        text = f"{text[: longest // 3]}...{text[-(longest - longest // 3 - 3) :]}"
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def guard_formula(text: str) -> str:
    """Put an apostrophe before a CSV cell that a spreadsheet would run. `unguard_formula` undoes it exactly."""
    return f"'{text}" if text.lstrip("'").startswith(_FORMULA_STARTS) else text


def unguard_formula(text: str) -> str:
    return text[1:] if text.startswith("'") and text.lstrip("'").startswith(_FORMULA_STARTS) else text


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
