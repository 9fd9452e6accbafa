"""The ways in which weights are stored, with one `Format` for each.

To add one, subclass `Format` in a file of its own, and list it in `published.py` if checkpoints
come in it. The reference back end then runs it. The tuned ones go by its `code`.

A spec holds a format, and specs travel to processes that load no torch, such as the supervisor. So
these files import torch only inside the methods that need it.
"""
