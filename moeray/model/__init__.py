"""The part of the model that the router runs: everything but the experts."""
