"""The model, but for its routed experts. `decoder.py` has the whole, and `layer.py` one layer."""
