"""Lossless conversion between bytes and text, and escaping of untrusted text for display."""


def decode(raw: bytes) -> str:
    """Decode `raw` as UTF-8. Invalid bytes become surrogates, so `encode` restores `raw` exactly."""
    return raw.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def escape_unprintable(text: str) -> str:
    """Return `text` as one printable line, with control characters and invalid bytes as backslash escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else _escape_char(char) for char in text)


def escape_lines(text: str) -> str:
    """Like `escape_unprintable`, but keep line feeds."""
    return "\n".join(map(escape_unprintable, text.split("\n")))


def _escape_char(char: str) -> str:
    if "\udc80" <= char <= "\udcff":
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char.encode("unicode_escape").decode()
