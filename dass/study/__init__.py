"""Trains many runs, and reports them as tables and a page."""

from dass.study.running import run_study
from dass.study.summary import Summary

__all__ = ["Summary", "run_study"]
