"""Readers of label and feature files. `registry` chooses one by the ending of the file."""
