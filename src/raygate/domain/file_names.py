"""Checks the names of a project's files."""

import re

from raygate.domain.errors import Invalid

_LONGEST = 900
# Surrogates stand for bytes that are not UTF-8. U+10FFFF ends the range of names that a prefix selects.
_REFUSED = re.compile("[\\\\\0-\x1f\x7f-\x9f\ud800-\udfff\U0010ffff]")


def check_file_name(name: str) -> None:
    """Raise Invalid unless the name is safe as a relative path on the machine of whoever fetches the file."""
    if _REFUSED.search(name) or {"", ".", ".."} & set(name.split("/")) or len(name.encode()) > _LONGEST:
        raise Invalid(
            f"{name[:200]!r} is not a valid name for a file; write it like data/train.csv: a relative path of up to "
            f"{_LONGEST} bytes of UTF-8, without . or .., a backslash or a control character"
        )
