"""Speculative decoding: guesses at a sequence's next tokens, for a step to check."""
