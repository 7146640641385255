"""Reading a token, a password or a key from a file."""

from pathlib import Path


def read_secret(path: Path, errors: str = "replace") -> str:
    """Return the file's text, without the BOM and the blank space that editors add around it."""
    return path.expanduser().read_text("utf-8-sig", errors).strip()
