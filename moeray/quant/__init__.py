"""The ways in which weights are stored."""
