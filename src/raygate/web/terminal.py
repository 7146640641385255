"""A log's lines as a terminal would leave them: in colour, and with progress bars at their last state."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache

from markupsafe import Markup, escape

_CONTROL = re.compile(
    r"\x1b\[([0-9;]{0,100})m"  # Colours. All that follow are dropped.
    r"|\x1b\[[0-?]*[ -/]*[@-~]"
    r"|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?"
    r"|\x1b[ -/]*[0-~]?"
    r"|[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]"
)


def plain(text: str) -> str:
    """Keeps every line end."""
    return _CONTROL.sub("", text)


def last_frame(line: str) -> str:
    """What was written after the last carriage return that anything visible follows."""
    if "\r" not in line:
        return line
    frames = line.rstrip("\r").split("\r")
    shown = next((at for at in reversed(range(len(frames))) if plain(frames[at]).strip()), 0)
    return "".join(frames[shown:])


@dataclass(frozen=True)
class _Pen:
    """Colours are one of eight, since the content security policy allows classes and no inline styles."""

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
        self._marked = re.compile(f"({re.escape(marked)})", re.IGNORECASE) if marked else None

    def html(self, line: str) -> Markup:
        spans = []
        pieces = _CONTROL.split(last_frame(line))
        for text, codes in zip(pieces[::2], [*pieces[1::2], None], strict=True):
            if text:
                classes = self._pen.classes
                spans.append(f'<span class="{classes}">{self._text(text)}</span>' if classes else self._text(text))
            if codes is not None:
                self._pen = _after(self._pen, codes)
        return Markup("".join(spans))

    def _text(self, text: str) -> str:
        pieces = self._marked.split(text) if self._marked else [text]
        return "".join(f"<mark>{escape(piece)}</mark>" if at % 2 else escape(piece) for at, piece in enumerate(pieces))


@lru_cache(maxsize=1024)
def _after(pen: _Pen, sequence: str) -> _Pen:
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
    """Of xterm's 256: sixteen by name, a cube of six levels, then greys."""
    if number < 16:
        return number % 8
    if number >= 232:
        return 0 if number < 244 else 7
    return _nearest([(number - 16) // size % 6 * 51 for size in (36, 6, 1)])


def _nearest(rgb: list[int]) -> int:
    if max(rgb) - min(rgb) < 32:
        return 0 if max(rgb) < 128 else 7
    return sum(1 << at for at, level in enumerate(rgb) if 2 * level > max(rgb) + min(rgb))
