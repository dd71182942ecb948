import importlib
import io
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from dass.files import write_atomically


def import_in_background() -> None:
    """For a caller that will draw after other work, some of which it spends waiting."""
    modules = ("matplotlib.figure", "matplotlib.backends.backend_agg")
    threading.Thread(target=lambda: [importlib.import_module(name) for name in modules]).start()


def write_figure(path: Path, draw: Callable[[], Any]) -> None:
    """Writes the matplotlib figure that `draw` makes as a PNG."""
    # Imported here because it takes half a second.
    import matplotlib

    # Without this, a name between dollar signs is read as a formula.
    with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9}):
        picture = io.BytesIO()
        draw().savefig(picture, format="png", dpi=120)
    write_atomically(path, picture.getvalue())
