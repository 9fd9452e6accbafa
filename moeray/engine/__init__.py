"""Continuous batching over token ids. The engine knows nothing of text or protocols."""
