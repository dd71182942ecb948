"""The colour that a class has in every picture, page and video."""

from collections.abc import Iterable
from typing import Any

from dass.data.classes import NameIndex
from dass.data.partial_labels import UNLABELLED

_GREYS = {"background": "0.88", UNLABELLED: "0.7"}


def class_colours(classes: Iterable[str], shown: Iterable[str] | None = None) -> dict[str, Any]:
    """Returns a matplotlib colour for each name that is `shown`, by default for each class.

    A class's colour depends only on the set of `classes`. Background is grey.
    """
    from matplotlib import colormaps

    known = NameIndex(sorted(set(classes)))
    spelled = {n: known.spelling(n) or n for n in (known.names if shown is None else shown)}
    # Names that are not among the classes come last, so that they move no class.
    names = dict.fromkeys([*known.names, *sorted(spelled.values())])
    # tab20's dark shades, then its light ones, without its greys.
    palette = [colormaps["tab20"](i) for i in (*range(0, 20, 2), *range(1, 20, 2)) if i // 2 != 7]
    # Past those, golden-ratio steps keep neighbours in the alphabet far apart in colour.
    palette += [colormaps["turbo"](i * 0.618034 % 1) for i in range(len(names) - len(palette))]
    colours = dict(zip((n for n in names if n.lower() not in _GREYS), palette, strict=False))
    return {name: _GREYS.get(own.lower()) or colours[own] for name, own in spelled.items()}


def class_levels(
    classes: Iterable[str], shown: Iterable[str] | None = None
) -> dict[str, tuple[int, ...]]:
    """Returns the colours of `class_colours` as red, green and blue from 0 to 255."""
    from matplotlib.colors import to_rgb

    colours = class_colours(classes, shown).items()
    return {name: tuple(round(255 * part) for part in to_rgb(colour)) for name, colour in colours}
