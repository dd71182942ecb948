"""Finds a font for each character of a name, among matplotlib's own and the system's."""

import functools
import itertools
import unicodedata
import warnings
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

DEFAULT_FAMILY = "DejaVu Sans"


@dataclass(frozen=True, eq=False)
class Font:
    path: str
    family: str
    characters: NDArray[np.int32]

    def has(self, char: str) -> bool:
        return bool((self.characters == ord(char)).any())


def in_fonts(text: str) -> list[tuple[str, Font]]:
    """Splits a text into parts that one font can draw each.

    A character that no font has becomes its code point, so that different names stay different.
    """
    default, drawn = _default_font(), []
    missing = frozenset(char for char in text if not (default.has(char) or char.isspace()))
    fonts = [default, *_fonts_for(missing)]
    for char in text:
        if font := next((font for font in fonts if font.has(char)), None):
            drawn.append((char, font))
        elif char.isspace():
            drawn.append((" ", default))
        elif unicodedata.category(char) not in ("Cc", "Cf", "Mn"):
            drawn.append((f"[{ord(char):04X}]", default))
            warnings.warn(
                "no installed font has some characters of the names, so their code points are "
                "drawn; install a font that has them, such as Noto Sans CJK",
                stacklevel=1,
            )
    parts = itertools.groupby(drawn, key=lambda pair: pair[1])
    return [("".join(char for char, _ in part), font) for font, part in parts]


def legible(text: str) -> str:
    """Returns the text as it is drawn."""
    return "".join(part for part, _ in in_fonts(text))


@functools.cache
def _open(path: str) -> Font:
    from matplotlib.ft2font import FT2Font

    face = FT2Font(path)
    # Apple's LastResort has a placeholder for every character, and bitmaps have only one size.
    is_usable = face.scalable and "lastresort" not in face.family_name.replace(" ", "").lower()
    return Font(
        path, face.family_name, np.fromiter(face.get_charmap() if is_usable else (), np.int32)
    )


@functools.cache
def _default_font() -> Font:
    from matplotlib import font_manager

    return _open(str(font_manager.findfont(DEFAULT_FAMILY)))


@functools.cache
def _system_paths() -> list[str]:
    """Asks the system, since matplotlib's stored list lacks the fonts installed after it."""
    from matplotlib import font_manager

    def plain_first(path: str) -> tuple[bool, bool, str]:
        styles = ("bold", "italic", "oblique", "light", "thin", "black")
        return any(style in path.lower() for style in styles), "sans" not in path.lower(), path

    return sorted(font_manager.findSystemFonts(), key=plain_first)


@functools.lru_cache(256)
def _fonts_for(characters: frozenset[str]) -> list[Font]:
    """Returns fonts of the system that have these characters between them."""
    from matplotlib import font_manager

    wanted, fonts = set(characters), []
    for path in _system_paths() if wanted else ():
        # A system may have font files that FreeType or matplotlib cannot read.
        with suppress(OSError, RuntimeError, ValueError):
            if found := set(filter((font := _open(path)).has, wanted)):
                font_manager.fontManager.addfont(path)
                fonts.append(font)
                wanted -= found
        if not wanted:
            break
    return fonts
