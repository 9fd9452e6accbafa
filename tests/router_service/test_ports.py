"""The check of listeners. It runs in a network of its own, so that no port is really open."""

import json
import subprocess
import sys

import pytest

from tests.support.isolated import UNSHARE
from tests.support.requirements import require_namespaces

pytestmark = pytest.mark.slow

CHECK = """
import json, os, socket, sys
from moeray.errors import StartupError
from router_service.launch.ports import Ports, check_listeners

for host, address, port, ours in json.loads(sys.argv[1]):
    with socket.create_server((address, port)):
        try:
            check_listeners(Ports(host, 9000, 8000), [os.getpid()] if ours else [])
            print("passed")
        except StartupError as error:
            print(str(error).partition(", which")[0])
"""
# The chosen host; a listener's address and port, and whether it is in a private Ray's process.
CASES = {
    ("127.0.0.1", "127.0.0.1", 9000, True): "passed",
    ("127.0.0.1", "0.0.0.0", 9000, False): "Ray listens on 0.0.0.0, port 9000",
    ("0.0.0.0", "0.0.0.0", 8000, True): "passed",
    ("0.0.0.0", "0.0.0.0", 7000, True): "Ray listens on 0.0.0.0, port 7000",
    ("127.0.0.1", "0.0.0.0", 7000, False): "passed",
}


def test_a_listener_on_more_addresses_than_were_asked_for_is_refused():
    require_namespaces()
    command = *UNSHARE, sys.executable, "-c", CHECK, json.dumps(list(CASES))
    assert subprocess.check_output(command, text=True).splitlines() == list(CASES.values())
