import os
from functools import cache

from router_service.launch.worker_setup import LIBRARY_VARIABLES, RAY_VARIABLES

# Before torch loads: the tests run a router and its shards on the same cores.
os.environ |= {name: LIBRARY_VARIABLES[name] for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY")}
os.environ |= RAY_VARIABLES  # above all, no test starts a stock Ray by accident
os.environ["MOERAY_DEVICE"] = "cpu"  # unless a test asks for GPUs
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read as Triton loads

from hypothesis import HealthCheck, settings

from tests.support.families import tiny_model
from tests.support.published import QUANTISED
from tests.support.tiny import save

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def model():
    return tiny_model()


@pytest.fixture(scope="session")
def folder(model, tmp_path_factory):
    return save(model, tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """From the name of a family or a quantised checkpoint to its folder and its oracle."""

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp(name)
        if name in QUANTISED:
            return folder, QUANTISED[name](folder)
        model = tiny_model(name)
        return save(model, folder), model

    return make


@pytest.fixture(scope="session")
def long_folder(tmp_path_factory):
    """The tiny model with a context so long that a request runs until it is cancelled."""
    return save(tiny_model(max_position_embeddings=200_000), tmp_path_factory.mktemp("long"))
