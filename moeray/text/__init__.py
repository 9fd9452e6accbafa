"""The request, and the text on both sides of the engine: text to tokens, and tokens to answers."""
