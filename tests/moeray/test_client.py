import socket
import subprocess
import sys

import pytest

from moeray import Client, InvalidRequest, Unavailable


@pytest.fixture
def unserved():
    """A client whose address has no listener."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with Client(f"127.0.0.1:{reserved.getsockname()[1]}") as client:
            yield client


@pytest.mark.parametrize("module", ["moeray", "router_service.cli.main"])
def test_importing_loads_nothing_heavy(module):
    heavy = "{'torch', 'ray', 'numba', 'transformers'}"
    script = f"import sys, {module}; print(sorted({heavy} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"


def test_the_client_needs_only_grpcio_protobuf_and_numpy():
    script = (
        "import sys, grpc, grpc.aio, numpy, google.protobuf; before = set(sys.modules); "
        "from moeray import AsyncClient, Client; "
        "print(*{name.partition('.')[0] for name in set(sys.modules) - before})"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert set(loaded) - sys.stdlib_module_names - {"google", "grpc", "numpy"} == {"moeray"}


def test_no_server_is_reported_with_its_address(unserved):
    with pytest.raises(Unavailable, match=r"server at 127\.0\.0\.1:\d+ is unavailable"):
        unserved.generate("Hello")


@pytest.mark.parametrize(
    ("prompt", "options"),
    [([2**40], {}), ([{"speaker": "me"}], {}), ("a", {"temprature": 1}), (5, {})],
)
def test_what_protobuf_cannot_carry_is_an_invalid_request(unserved, prompt, options):
    with pytest.raises(InvalidRequest, match="cannot be sent"):
        unserved.generate(prompt, **options)
