"""The processes that run grammars. One holds the tokenizer, and forks a worker for each request.

The router sends a worker a pickled `Job`, and then a `TOKEN` for each token of each answer. The
worker replies to each with an `ANSWER` and the mask for the next token. If the grammar fails, it
sends `FAILED` and the reason, and ends. If it is over its budget, it only ends.
"""

import os
import pickle
import resource
import select
import signal
import socket
import struct
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from moeray.grammar.lark import Grammar

TOKEN = struct.Struct("ii")  # the answer's index, and its token
ANSWER = struct.Struct("i")  # its index
Job = tuple[Grammar, bool]  # and whether this is a trial, which gets little time to compile
EVERY_ANSWER, FAILED = -1, -2  # in place of an index

# CPU time. For its masks a worker starts with some, earns more with each, and can save up no more.
_TRIAL_SECONDS, _COMPILE_SECONDS = 0.1, 5.0
_MASK_SECONDS, _SECONDS_PER_MASK = 0.5, 0.02
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 256 << 20  # llguidance follows a schema's references by recursion
_NICENESS = 5  # steps come first, but a mask should be there by the end of one


def main() -> None:
    """Standard input is a socket. It brings the tokenizer, and then each worker's connection."""
    router = socket.socket(fileno=sys.stdin.fileno())
    with router.makefile("rb") as reader:
        tokenizer = LLTokenizer(*pickle.load(reader))
    router.sendall(b"\0")  # nothing else is sent before this, so `reader` has taken nothing else
    os.nice(_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the workers
    while files := socket.recv_fds(router, 1, 1)[1]:
        with socket.socket(fileno=files[0]) as connection:
            if os.fork() == 0:
                router.close()
                _work(connection, tokenizer)


def _work(connection: socket.socket, tokenizer: LLTokenizer) -> NoReturn:
    """It ends as soon as the router hangs up, even in the middle of a mask."""
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a panic quotes the grammar
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
        threading.stack_size(_STACK_BYTES)
        threading.Thread(target=_answer, args=(connection, tokenizer)).start()
        hang_up = select.poll()
        hang_up.register(connection, select.POLLRDHUP)
        hang_up.poll()
    finally:
        os._exit(0)


def _answer(connection: socket.socket, tokenizer: LLTokenizer) -> NoReturn:
    try:
        reader = connection.makefile("rb")
        with ThreadPoolExecutor(1, initializer=os.nice, initargs=(_NICENESS,)) as nicer_still:
            start = nicer_still.submit(_compile, pickle.load(reader), tokenizer).result()
        _allow(_MASK_SECONDS)
        _send_mask(connection, EVERY_ANSWER, start)
        matchers: defaultdict[int, LLMatcher] = defaultdict(start.deep_copy)
        while message := reader.read(TOKEN.size):
            credit, _ = signal.getitimer(signal.ITIMER_PROF)
            _allow(min(credit + _SECONDS_PER_MASK, _MASK_SECONDS))
            answer, token = TOKEN.unpack(message)
            matchers[answer].consume_token(token)
            _send_mask(connection, answer, matchers[answer])
    except ValueError as error:
        connection.sendall(ANSWER.pack(FAILED) + f"{error!s:.300}".encode())
    finally:
        os._exit(0)


def _allow(seconds: float) -> None:
    """After this much more CPU time a signal comes, which ends the process."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _compile(job: Job, tokenizer: LLTokenizer) -> LLMatcher:
    grammar, is_trial = job
    _allow(_TRIAL_SECONDS if is_trial else _COMPILE_SECONDS)
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar.to_lark(), log_level=0, limits=limits)
    _allow(_TRIAL_SECONDS if is_trial else _MASK_SECONDS)
    matcher.compute_bitmask()  # the first does much of the work
    return matcher


def _send_mask(connection: socket.socket, answer: int, matcher: LLMatcher) -> None:
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    connection.sendall(ANSWER.pack(answer) + mask)


if __name__ == "__main__":
    main()
