"""Scores and predictions as tables, files and pictures."""
