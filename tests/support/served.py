"""Runs the real `moeray` command."""

import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

from moeray import Client

_SCRIPT = Path(sys.executable).with_name("moeray")
MOERAY = [str(_SCRIPT)] if _SCRIPT.exists() else [sys.executable, "-m", "router_service"]
FREE_PORTS = ["--grpc-port", "0", "--http-port", "0"]

# A line of the log, with any traceback that belongs to it.
_RECORD = re.compile(r"^[\d-]{10} [\d:.]{12} [A-Z]+ .*\n(?:  .*\n)*", re.M)


def moeray(*arguments, **options):
    command = [*MOERAY, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


class Output:
    """Reads a process's output all the time, so that its pipe never fills."""

    def __init__(self, stream):
        self.text = ""
        self._reader = threading.Thread(target=self._read, args=(stream,), daemon=True)
        self._reader.start()

    @property
    def has_ended(self):
        return not self._reader.is_alive()

    def _read(self, stream):
        with stream:
            for line in stream:
                self.text += line

    def log(self):
        return "".join(_RECORD.findall(self.text))

    def besides_log(self):
        return _RECORD.sub("", self.text)


@dataclass
class Server:
    process: subprocess.Popen
    address: str
    url: str
    client: Client
    http: httpx.Client
    banner: str
    output: Output

    def processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *filter(is_alive, root.children(recursive=True))]

    def metrics(self):
        """{(name, *label values): value}"""
        return {
            (sample.name, *sample.labels.values()): sample.value
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
        }

    def log(self):
        """The log so far, as one text. A line comes a moment after its event: `wait_until` it."""
        return self.output.log()

    def stop(self, number=signal.SIGTERM):
        self.process.send_signal(number)
        return self.wait()

    def wait(self):
        """Waits for its end. Returns what it printed after it was ready, besides its log."""
        self.process.wait(timeout=60)
        wait_until(lambda: self.output.has_ended)
        return self.output.besides_log().removeprefix(self.banner)


@contextmanager
def serving(model, *flags, program=MOERAY, **options):
    command = [*program, "serve", str(model), *FREE_PORTS, *map(str, flags)]
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )
    try:
        output = Output(process.stdout)
        wait_until(lambda: "/metrics" in output.besides_log() or output.has_ended, 600)
        printed = "".join(output.besides_log().partition("/metrics\n")[:2])
        assert "/metrics" in printed, f"The server did not start:\n{output.text}"
        address, url = (re.search(rf"{name} +(\S+)", printed)[1] for name in ("gRPC", "HTTP"))
        with (
            Client(address, timeout=300) as client,
            httpx.Client(base_url=url, timeout=120, trust_env=False) as http,
        ):
            yield Server(process, address, url, client, http, printed, output)
    finally:
        if process.poll() is None:
            process.terminate()
            process.wait(timeout=60)


def wait_until(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "Waited in vain."
        time.sleep(0.02)


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
