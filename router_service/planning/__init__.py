"""Whether a model will fit, and where its parts go. It is decided before anything loads."""
