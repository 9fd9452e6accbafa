"""From a row of logits to a token: penalties, then a grammar's mask, then the draw."""
