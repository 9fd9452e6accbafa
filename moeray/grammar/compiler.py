"""Compiles each grammar in a worker process of its own."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from moeray.grammar import worker
from moeray.grammar.lark import Grammar
from moeray.grammar.matcher import Matcher
from moeray.grammar.protocol import EVERY_ANSWER, Job

_CHECK_SECONDS = 0.05


class GrammarCompiler:
    """The owner of the grammar workers, of which each request with a grammar gets one.

    They are forked from a parent process, which starts with the first grammar and ends with this
    object.
    """

    def __init__(self, tokenizer_json: str, vocab_size: int, eos_token_ids: list[int]) -> None:
        self._tokenizer_args = tokenizer_json, vocab_size, eos_token_ids
        self._vocab_size = vocab_size
        self._parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._parent_lock = threading.Lock()
        self._slow_compiles = threading.Semaphore(2)
        # A process inherits its thread's priority, and `compile` runs on low-priority threads.
        self._normal_priority_thread = ThreadPoolExecutor(1)
        self._normal_priority_thread.submit(lambda: None)  # starts the thread from this one

    def compile(self, grammar: Grammar, cancelled: threading.Event) -> Matcher:
        """Blocks until the first mask is there, or `cancelled` is set.

        Every grammar gets a short trial at once. Only those that need longer wait for each other.
        """
        matcher = self._start_worker(Job(grammar, is_trial=True), cancelled)
        if matcher.is_over_budget:
            with self._slow_compiles:
                if not cancelled.is_set():
                    matcher = self._start_worker(Job(grammar, is_trial=False), cancelled)
        matcher.mask(EVERY_ANSWER)  # raises if it has failed
        return matcher

    def close(self) -> None:
        """End the parent process now. Each worker ends when its matcher closes."""
        with self._parent_lock:
            if self._parent:
                process, connection = self._parent
                self._parent = None
                connection.close()
                process.kill()
                process.wait()

    def _start_worker(self, job: Job, cancelled: threading.Event) -> Matcher:
        ours, theirs = socket.socketpair()
        with theirs, self._parent_lock:
            if self._parent is None or self._parent[0].poll() is not None:
                self._parent = self._normal_priority_thread.submit(self._start_parent).result()
            socket.send_fds(self._parent[1], [b"\0"], [theirs.fileno()])
        with suppress(ConnectionError):  # the worker has ended, as `has_mask` will find
            ours.sendall(pickle.dumps(job), socket.MSG_NOSIGNAL)
        matcher = Matcher(ours, self._vocab_size)
        while not matcher.has_mask(EVERY_ANSWER, _CHECK_SECONDS):
            if cancelled.is_set():
                matcher.close()
        return matcher

    def _start_parent(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", worker.__name__],
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # or a signal to the server's group would cut its drain
            )
        ours.sendall(pickle.dumps(self._tokenizer_args), socket.MSG_NOSIGNAL)
        ours.recv(1)  # it has built its tokenizer
        return process, ours
