"""The processes that run grammars. One holds the tokenizer, and forks a worker for each request."""

import os
import pickle
import resource
import select
import signal
import socket
import sys
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import NoReturn

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from moeray.grammar.protocol import ANSWER, EVERY_ANSWER, FAILED, TOKEN, Job

# Budgets of CPU time.
_TRIAL_SECONDS = 0.1
_COMPILE_SECONDS = 5.0
_MASK_SECONDS = 0.5  # a worker starts with this credit for its masks, and can save up no more
_SECONDS_PER_MASK = 0.02  # what each mask adds to the credit
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 256 << 20  # llguidance follows a schema's references by recursion
_NICENESS = 5  # steps come first, but a mask should be there by the end of one


def main() -> None:
    """Runs the parent. Its stdin is a socket that brings the tokenizer, then each connection."""
    engine = socket.socket(fileno=sys.stdin.fileno())
    with engine.makefile("rb") as reader:
        tokenizer = LLTokenizer(*pickle.load(reader))
    engine.sendall(b"\0")  # nothing else is sent before this, so `reader` has taken nothing else
    os.nice(_NICENESS)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # the kernel then reaps the workers
    while files := socket.recv_fds(engine, 1, 1)[1]:
        with socket.socket(fileno=files[0]) as connection:
            if os.fork() == 0:
                engine.close()
                _run_worker(connection, tokenizer)


def _run_worker(connection: socket.socket, tokenizer: LLTokenizer) -> NoReturn:
    """Runs a worker until the engine hangs up, which ends it even in the middle of a mask."""
    try:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())  # a panic quotes the grammar
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
        threading.stack_size(_STACK_BYTES)
        threading.Thread(target=_serve_masks, args=(connection, tokenizer)).start()
        hang_up = select.poll()
        hang_up.register(connection, select.POLLRDHUP)
        hang_up.poll()
    finally:
        os._exit(0)


def _serve_masks(connection: socket.socket, tokenizer: LLTokenizer) -> NoReturn:
    try:
        reader = connection.makefile("rb")
        with ThreadPoolExecutor(1, initializer=os.nice, initargs=(_NICENESS,)) as lower_priority:
            initial = lower_priority.submit(_compile, pickle.load(reader), tokenizer).result()
        _set_cpu_budget(_MASK_SECONDS)
        _send_mask(connection, EVERY_ANSWER, initial)
        matchers: defaultdict[int, LLMatcher] = defaultdict(initial.deep_copy)
        while message := reader.read(TOKEN.size):
            credit, _ = signal.getitimer(signal.ITIMER_PROF)
            _set_cpu_budget(min(credit + _SECONDS_PER_MASK, _MASK_SECONDS))
            answer, token = TOKEN.unpack(message)
            matchers[answer].consume_token(token)
            _send_mask(connection, answer, matchers[answer])
    except ValueError as error:
        connection.sendall(ANSWER.pack(FAILED) + f"{error!s:.300}".encode())
    finally:
        os._exit(0)


def _set_cpu_budget(seconds: float) -> None:
    """Has a signal end the process after this much more CPU time."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _compile(job: Job, tokenizer: LLTokenizer) -> LLMatcher:
    grammar, is_trial = job
    _set_cpu_budget(_TRIAL_SECONDS if is_trial else _COMPILE_SECONDS)
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar.to_lark(), log_level=0, limits=limits)
    _set_cpu_budget(_TRIAL_SECONDS if is_trial else _MASK_SECONDS)
    matcher.compute_bitmask()  # the first does much of the work
    return matcher


def _send_mask(connection: socket.socket, answer: int, matcher: LLMatcher) -> None:
    mask = matcher.compute_bitmask()
    if matcher.is_error():
        raise ValueError(matcher.get_error())
    connection.sendall(ANSWER.pack(answer) + mask)


if __name__ == "__main__":
    main()
