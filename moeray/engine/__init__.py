"""Continuous batching over token ids. The engine knows nothing of text or protocols.

Start with `core.py`, which has the step: schedule, execute, update.
"""
