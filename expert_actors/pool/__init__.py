"""Keeps the pool whole, balanced and of the right size. None of it is on a request's path.

Nothing here imports Ray or reads the time: both come as arguments, which `cluster.py` describes.
"""
