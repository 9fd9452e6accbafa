"""The log's format, and its way from a worker to the launcher's standard error."""

import logging
import os
import re
import subprocess
import sys

import pytest

from router_service.launch.logs import LineFormatter, PipeHandler, relayed_to_stderr


def record(message, **fields):
    return logging.makeLogRecord({"msg": message, "levelname": "INFO", **fields})


def test_a_record_is_one_line_with_its_time_and_level():
    line = LineFormatter().format(record("é\n2030-01-01 \x1b[2J\x9b\u2028\ud83d"))
    time, _, rest = line.partition(" INFO ")
    assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{3}", time)
    assert rest == r"é\n2030-01-01 \x1b[2J\x9b\u2028\ud83d"


def test_a_traceback_is_indented_under_its_line():
    try:
        raise ValueError("one\ntwo\x07")
    except ValueError:
        first, *rest = LineFormatter().format(record("Oh.", exc_info=sys.exc_info())).split("\n")
    assert first.endswith(" INFO Oh.")
    assert rest[0].startswith("  Traceback")
    assert rest[-2:] == ["  ValueError: one", r"  two\x07"]


def test_lines_of_one_writer_after_another_reach_standard_error(tmp_path, capfd):
    with relayed_to_stderr(tmp_path) as pipe:
        for writer in range(2):
            handler = PipeHandler(pipe)
            for number in range(200):
                handler.handle(record(f"{writer}:{number}"))
        handler.handle(record("é" * 9000))
    *lines, long = capfd.readouterr().err.splitlines()
    assert [line.split()[-1] for line in lines] == [f"{w}:{n}" for w in (0, 1) for n in range(200)]
    assert long.endswith("é" * 2000)


@pytest.mark.timeout(30)
def test_a_pipe_that_nobody_reads_holds_up_no_writer_and_the_gap_is_reported(tmp_path):
    os.mkfifo(path := tmp_path / "log")
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    handler = PipeHandler(path)
    for _ in range(5000):
        handler.handle(record("x" * 500))
    kept = os.read(reader, 1 << 22).count(b"x\n")
    handler.handle(record("Read again."))
    notice, last = os.read(reader, 1 << 22).decode().splitlines()
    assert 0 < kept < 5000
    assert re.search(r"WARNING \d+ records are only in Ray's logs", notice)
    assert last.endswith("Read again.")
    os.close(reader)
    handler.handle(record("The launcher has ended."))


FLOOD = """
import logging, pathlib, sys
from router_service.launch.logs import PipeHandler, relayed_to_stderr

with relayed_to_stderr(pathlib.Path(sys.argv[1])) as pipe:
    handler = PipeHandler(pipe)
    for _ in range(5000):
        handler.handle(logging.makeLogRecord({"msg": "x" * 500}))
"""


@pytest.mark.slow
def test_the_launcher_ends_though_nobody_reads_its_standard_error(tmp_path):
    command = sys.executable, "-c", FLOOD, tmp_path
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        assert process.wait(timeout=120) == 0
