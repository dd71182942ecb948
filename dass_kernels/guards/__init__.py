"""Finds what a user's Python code reads, and checks on each call that none of it has changed.

`accelerate` and `replay` both skip that code, so both depend on these checks.
"""
