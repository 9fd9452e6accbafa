"""The pool's request for devices, against the scheduler of Ray's autoscaler, version 2."""

import asyncio
import os
import sys
import tempfile
from collections import Counter

import pytest
from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated.autoscaler_pb2 import ClusterResourceConstraint

from expert_actors.pool.autoscaler import ask_for_most
from tests.support.isolated import run_isolated
from tests.support.requirements import require_namespaces

# Without a cloud, the autoscaler of this one node can add nothing to its two cores.
ASK_A_REAL_RAY = """
import asyncio, pathlib, sys
from router_service.launch.ray_runtime import keep_ray_private
keep_ray_private(pathlib.Path(sys.argv[1]))
import ray
from expert_actors.nodes import request_devices
from expert_actors.pool.autoscaler import ask_for_most

ray.init("local", num_cpus=2, include_dashboard=False, _temp_dir=sys.argv[1])
try:
    assert asyncio.run(asyncio.wait_for(ask_for_most(request_devices, 0, 3), 200)) == (0, 2)
finally:
    ray.shutdown()
"""


class Cloud:
    """Up to four machines with two GPUs and no core for Ray, and three with eight cores."""

    def __init__(self, max_workers=None):
        self.launched, self._max_workers = Counter(), max_workers

    async def ask(self, gpus, cores):
        bundles = [{"GPU": 1}] * gpus + [{"CPU": 1}] * cores
        requests = ResourceRequestUtil.group_by_count(map(ResourceRequestUtil.make, bundles))
        request = SchedulingRequest(
            disable_launch_config_check=True,
            node_type_configs={
                "gpu": NodeTypeConfig("gpu", 0, 4, resources={"GPU": 2}),
                "cpu": NodeTypeConfig("cpu", 0, 3, resources={"CPU": 8}),
            },
            max_num_nodes=self._max_workers,
            cluster_resource_constraints=[ClusterResourceConstraint(resource_requests=requests)],
        )
        reply = ResourceDemandScheduler().schedule(request)
        self.launched = Counter({launch.instance_type: launch.count for launch in reply.to_launch})
        return not reply.infeasible_cluster_resource_constraints


def test_ray_adds_nothing_for_a_request_beyond_its_limits():
    cloud = Cloud()
    assert not asyncio.run(cloud.ask(9, 0))
    assert not cloud.launched


@pytest.mark.parametrize(
    ("wanted", "max_workers", "allowed", "machines"),
    [
        ((3, 0), None, (3, 0), {"gpu": 2}),
        ((9, 0), None, (8, 0), {"gpu": 4}),
        ((0, 100), None, (0, 24), {"cpu": 3}),
        ((20, 5), None, (8, 5), {"gpu": 4, "cpu": 1}),
        ((2, 100), None, (2, 24), {"gpu": 1, "cpu": 3}),
        ((20, 0), 3, (6, 0), {"gpu": 3}),
        ((5, 0), 0, (0, 0), {}),
    ],
)
def test_the_pool_gets_as_many_machines_as_are_allowed(wanted, max_workers, allowed, machines):
    cloud = Cloud(max_workers)
    assert asyncio.run(ask_for_most(cloud.ask, *wanted)) == allowed
    assert cloud.launched == machines


@pytest.mark.slow
def test_the_verdicts_of_a_running_autoscaler_are_read():
    require_namespaces()
    variables = os.environ | {"RAY_enable_autoscaler_v2": "1"}
    with tempfile.TemporaryDirectory() as home:
        outcome = run_isolated(sys.executable, "-c", ASK_A_REAL_RAY, home, env=variables)
    assert (outcome["status"], outcome["strays"]) == (0, 0)
