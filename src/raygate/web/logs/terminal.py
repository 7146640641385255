"""Renders a log's lines as a terminal would leave them: in colour, and with progress bars at their last state."""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

from markupsafe import Markup, escape

from raygate.domain.terminal_codes import CODES, COLOURS, plain


def finder(text: str) -> re.Pattern[str]:
    """Return a pattern that finds `text` literally, ignoring letter case."""
    return re.compile(re.escape(text), re.IGNORECASE)


def place_in(text: str, shown: int) -> int:
    """Convert an index in `plain(text)` to the index of the same character in `text`, with its terminal codes."""
    for control in CODES.finditer(text):
        if control.start() > shown:
            break
        shown += len(control[0])
    return shown


def frame_start(line: str) -> int:
    """Return where a line's last frame starts: after the last carriage return that visible text follows, or 0."""
    end = len(line)
    while (at := line.rfind("\r", 0, end)) >= 0 and not plain(line[at + 1 : end]).strip():
        end = at
    return at + 1


def last_frame(line: str) -> str:
    """Return what a terminal would show of a line that carriage returns have redrawn."""
    return line[frame_start(line) :].replace("\r", "")


@dataclass(frozen=True)
class _Pen:
    """The current text style. A colour is one of eight, since the content security policy forbids inline styles."""

    colour: int | None = None
    background: int | None = None
    weight: str = ""
    underline: bool = False

    @property
    def classes(self) -> str:
        colours = [f"{kind}{n}" for kind, n in (("fg", self.colour), ("bg", self.background)) if n is not None]
        return " ".join(filter(None, [*colours, self.weight, "underline" if self.underline else ""]))


class Terminal:
    """Turns lines into HTML, carrying colours on from one to the next."""

    def __init__(self, marked: str = "") -> None:
        self._pen = _Pen()
        self._marked = finder(marked) if marked else None

    def pass_over(self, text: str) -> None:
        """Apply the colour codes in text that is not shown, so that the following lines get the right colours."""
        for codes in COLOURS.findall(text, max(text.rfind("\x1b[0m"), 0)):
            self._pen = _after(self._pen, codes)

    def html(self, line: str) -> Markup:
        """Render one line as HTML, with its colours and with the marked text highlighted."""
        frame = last_frame(line)
        self.pass_over(line[: frame_start(line)])
        # A mark may run through several colours.
        edges = [at for found in self._marked.finditer(plain(frame)) for at in found.span()] if self._marked else []
        spans, at = [], 0
        pieces = CODES.split(frame)
        for text, codes in zip(pieces[::2], [*pieces[1::2], None], strict=True):
            if text:
                classes, shown = self._pen.classes, _with_marks(text, at, edges)
                spans.append(f'<span class="{classes}">{shown}</span>' if classes else shown)
                at += len(text)
            if codes is not None:
                self._pen = _after(self._pen, codes)
        return Markup("".join(spans))


def _with_marks(text: str, start: int, edges: list[int]) -> str:
    """Escape a piece of a line, and wrap its marked ranges in <mark>.

    `edges` are where marks begin and end in the line, and `start` is where `text` begins in it.
    """
    if not edges:
        return escape(text)
    first = bisect_right(edges, start)
    cuts = [0, *(edge - start for edge in edges[first : bisect_left(edges, start + len(text))]), len(text)]
    pieces = enumerate((escape(text[begin:end]) for begin, end in pairwise(cuts)), first)
    return "".join(f"<mark>{piece}</mark>" if number % 2 else piece for number, piece in pieces)


@lru_cache(maxsize=1024)
def _after(pen: _Pen, sequence: str) -> _Pen:
    """Return the pen as the codes of one SGR sequence, such as "1;31", leave it."""
    codes = (int(code or 0) for code in sequence.split(";"))
    for code in codes:
        if code == 0:
            pen = _Pen()
        elif code in (1, 2, 22):
            pen = replace(pen, weight={1: "bold", 2: "faint", 22: ""}[code])
        elif code in (4, 24):
            pen = replace(pen, underline=code == 4)
        elif code // 10 in (3, 4, 9, 10):
            colour = None if code % 10 == 9 else code % 10
            if colour == 8:
                is_rgb = next(codes, 0) == 2
                colour = _nearest([next(codes, 0) for _ in "rgb"]) if is_rgb else _from_palette(next(codes, 0))
            pen = replace(pen, colour=colour) if code // 10 in (3, 9) else replace(pen, background=colour)
    return pen


def _from_palette(number: int) -> int:
    """Return the nearest of our eight colours for one of xterm's 256: sixteen named, a 6x6x6 cube, then greys."""
    if number < 16:
        return number % 8
    if number >= 232:
        return 0 if number < 244 else 7
    return _nearest([(number - 16) // size % 6 * 51 for size in (36, 6, 1)])


def _nearest(rgb: list[int]) -> int:
    if max(rgb) - min(rgb) < 32:
        return 0 if max(rgb) < 128 else 7
    return sum(1 << at for at, level in enumerate(rgb) if 2 * level > max(rgb) + min(rgb))
