"""From labels to a paper's numbers: tables of bouts, agreement, and what to check first."""

from typing import TYPE_CHECKING

from dass.imports import lazy_exports

if TYPE_CHECKING:
    from dass.analysis.reviewing import review
    from dass.analysis.summarizing import Summary, summarize

__all__ = ["Summary", "review", "summarize"]
__getattr__ = lazy_exports(__name__)
