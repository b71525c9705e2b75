"""Users' names of classes, in letters that a figure can draw."""

import logging
from typing import Any

import matplotlib
from matplotlib import font_manager

from tilefuse.utils.printing import printable

log = logging.getLogger("tilefuse.pictures")

_LONGEST_NAME = 20


def legible(names: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Short names, and the options of a text that draws them as they are.

    matplotlib's own font lacks Chinese and other scripts, so installed ones fill in. A letter that none has
    is spelt out, since boxes all look alike.
    """
    names = [printable(name) for name in names]
    families = list(matplotlib.rcParams["font.family"])
    lacking = _lacking(font_manager.findfont(font_manager.FontProperties()), set("".join(names)))
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: (font.name, font.fname)):
        # Last Resort has every letter, as a box.
        usable = font.style == "normal" and font.weight in (400, 500) and "Resort" not in font.name
        if lacking and usable and (left := _lacking(font.fname, lacking)) != lacking:
            families.append(font.name)
            lacking = left
    if lacking:
        log.warning(
            "no font has the letter %s, so it is spelt out; install one that has, and delete %s/fontlist*",
            min(lacking),
            matplotlib.get_cachedir(),
        )
    spellings = {ord(letter): ascii(letter)[1:-1] for letter in lacking}
    return [_short(x.translate(spellings)) for x in names], {"family": families, "parse_math": False}


def _lacking(file: str, letters: set[str]) -> set[str]:
    try:
        font = font_manager.get_font(file)
    except (OSError, RuntimeError):  # removed since matplotlib listed it
        return letters
    return {letter for letter in letters if not font.get_char_index(ord(letter))}


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 1] + "…"
