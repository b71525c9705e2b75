"""Font fallback for class names in figures."""

import logging
from typing import Any

import matplotlib
from matplotlib import font_manager

from tilefuse.utils.printing import printable

log = logging.getLogger("tilefuse.pictures")

_MAX_NAME_LENGTH = 20


def drawable_names(names: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Returns the names, truncated, and the matplotlib text options that draw them literally.

    matplotlib's default font lacks Chinese and other scripts, so installed fonts serve as fallbacks. A
    character that no font has is written as an escape sequence, since missing glyphs all look alike.
    """
    names = [printable(name) for name in names]
    families = list(matplotlib.rcParams["font.family"])
    missing = _missing_glyphs(font_manager.findfont(font_manager.FontProperties()), set("".join(names)))
    for font in sorted(font_manager.fontManager.ttflist, key=lambda font: (font.name, font.fname)):
        # The "Last Resort" font has a placeholder box for every character.
        usable = font.style == "normal" and font.weight in (400, 500) and "Resort" not in font.name
        if missing and usable and (remaining := _missing_glyphs(font.fname, missing)) != missing:
            families.append(font.name)
            missing = remaining
    if missing:
        log.warning(
            "no font has the letter %s, so it is spelt out; install one that has, and delete %s/fontlist*",
            min(missing),
            matplotlib.get_cachedir(),
        )
    escapes = {ord(letter): ascii(letter)[1:-1] for letter in missing}
    return [_truncate(x.translate(escapes)) for x in names], {"family": families, "parse_math": False}


def _missing_glyphs(file: str, letters: set[str]) -> set[str]:
    try:
        font = font_manager.get_font(file)
    except (OSError, RuntimeError):  # the font was uninstalled after matplotlib cached its list
        return letters
    return {letter for letter in letters if not font.get_char_index(ord(letter))}


def _truncate(name: str) -> str:
    return name if len(name) <= _MAX_NAME_LENGTH else name[: _MAX_NAME_LENGTH - 1] + "…"
