"""The messages between a `Matcher` and its worker.

The worker gets a pickled `Job`, and then a `TOKEN` for each token of each answer. It replies to
each with an `ANSWER` and the mask for the next token. If the grammar fails, it sends `FAILED` and
the reason, and ends. If it is over its budget, it only ends.
"""

import struct
from typing import NamedTuple

from moeray.grammar.lark import Grammar

TOKEN = struct.Struct("ii")  # the answer's index, and its token
ANSWER = struct.Struct("i")  # its index
# These stand in place of an index.
EVERY_ANSWER = -1
FAILED = -2


class Job(NamedTuple):
    """The grammar that a worker is to compile."""

    grammar: Grammar
    is_trial: bool  # a trial gets little time to compile
