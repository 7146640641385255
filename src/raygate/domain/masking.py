"""Replaces known pieces of text, such as secrets, in a stream that arrives in arbitrary chunks."""

import json
import re
from collections.abc import Iterable, Mapping
from urllib.parse import unquote

MASK = b"***"
_SHORTEST_PART = 8
_URL_PASSWORD = re.compile(r"://[^:/\s]*:([^/\s]+)@")


def masks(secrets: Iterable[str]) -> dict[bytes, bytes]:
    """Return the replacements that hide these secrets in output: each form that a secret may take, mapped to MASK.

    The forms are the secret as it is and as Python or JSON quote it. Its single lines count too, since Ray puts a
    prefix before every line that a worker prints. So does the password of each URL in it, since tools quote that alone.
    """
    found: dict[bytes, bytes] = {}
    # A job gets the URL of a package index with each $ percent-encoded.
    for secret in {form for given in secrets for form in (given, given.replace("$", "%24"))}:
        passwords = _URL_PASSWORD.findall(secret)
        parts = (part.strip() for part in (*secret.splitlines(), *passwords, *map(unquote, passwords)))
        long_parts = [part for part in parts if len(part) >= _SHORTEST_PART]
        whole = secret.strip()
        quoted = (repr(whole)[1:-1], json.dumps(whole)[1:-1], json.dumps(whole, ensure_ascii=False)[1:-1])
        found |= {piece.encode(): MASK for piece in (whole, *quoted, *long_parts) if piece}
    return found


def mask_text(text: str, secrets: Iterable[str]) -> str:
    """Return a message with the secrets, and the credentials of any URL, replaced by ***."""
    replacer = Replacer(masks(secrets))
    masked = (replacer.feed(text.encode(errors="replace")) + replacer.finish()).decode(errors="replace")
    return re.sub(r'://[^/\s"]+@', "://***@", masked).replace("\0", "")


class Replacer:
    """Replaces byte strings in a stream.

    The output is the same however the input is cut into chunks, so a copy can resume from any point.
    """

    def __init__(self, replacements: Mapping[bytes, bytes]) -> None:
        self._replacements = replacements
        self.pending = b""
        """The end of the input, kept back because it may be the start of a match."""

    def feed(self, chunk: bytes) -> bytes:
        """Take the next chunk, and return the output that is certain so far.

        A possible start of a match is kept back.
        """
        data = self.pending + chunk
        output, position, undecided = [], 0, self._undecided_from(data, 0)
        if pattern := self._pattern_for(data):
            for match in pattern.finditer(data):
                if match.start() >= undecided:
                    break
                output += [data[position : match.start()], self._replacements[match[0]]]
                position = match.end()
                if position > undecided:
                    undecided = self._undecided_from(data, position)
        self.pending = data[undecided:]
        return b"".join([*output, data[position:undecided]])

    def finish(self) -> bytes:
        """Return the rest of the output, once the input has ended."""
        rest, self.pending = self.pending, b""
        pattern = self._pattern_for(rest)
        return pattern.sub(lambda match: self._replacements[match[0]], rest) if pattern else rest

    def _pattern_for(self, data: bytes) -> re.Pattern[bytes] | None:
        """Compile a pattern for the strings to replace that occur in `data`, or return None if none does.

        Most chunks have none, and keeping a pattern for each job would take much memory.
        """
        present = sorted((piece for piece in self._replacements if piece in data), key=len, reverse=True)
        return re.compile(b"|".join(map(re.escape, present))) if present else None

    def _undecided_from(self, data: bytes, start: int) -> int:
        """Return the first offset, from `start` on, at which the rest of `data` may be the start of a match."""
        earliest = len(data)
        for piece in self._replacements:
            at = data.find(piece[:1], max(start, len(data) - len(piece) + 1), earliest)
            while at != -1 and not piece.startswith(memoryview(data)[at:]):
                at = data.find(piece[:1], at + 1, earliest)
            if at != -1:
                earliest = at
        return earliest
