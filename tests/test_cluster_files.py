"""What can be checked of `cluster/` without a cloud, Kubernetes or Docker."""

import re
import subprocess
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from moeray.errors import StartupError
from moeray.text.request import MAX_MESSAGE_BYTES
from router_service.api.servicers import SERVICERS
from router_service.settings import load_cluster_settings
from tests.support.requirements import require_programs

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def read(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_a_cloud_file_passes_rays_schema_and_starts_nodes_as_the_local_one_does(cloud):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config, local = read(f"{cloud}.yaml"), read("local.yaml")
    validate_config(prepared := prepare_config(config))
    unlike = {
        "provider",
        "auth",
        "setup_commands",
        "head_setup_commands",
        "head_start_ray_commands",
    }
    for key in local.keys() - unlike:
        assert config[key] == local[key]
    assert local["head_start_ray_commands"][0].endswith(*config["head_start_ray_commands"])
    assert f"{local['setup_commands'][0]} {cloud}" in prepared["head_setup_commands"]
    assert "security_group" not in config["provider"]
    assert all(kind["resources"]["GPU"] for kind in config["available_node_types"].values())


def test_gcps_machines_have_a_kind_of_disk_that_g2_takes_in_their_own_zone():
    config = read("gcp.yaml")
    balanced = f"zones/{config['provider']['availability_zone']}/diskTypes/pd-balanced"
    for kind in config["available_node_types"].values():
        (disk,) = kind["node_config"]["disks"]
        assert disk["initializeParams"]["diskType"] == balanced


def test_the_serve_config_agrees_with_the_code():
    from ray.serve.schema import ServeDeploySchema

    config = ServeDeploySchema.model_validate(read("serve.yaml"))
    variables = config.controller_options.runtime_env["env_vars"]
    assert config.grpc_options.grpc_servicer_functions == SERVICERS
    assert int(variables["RAY_SERVE_GRPC_MAX_MESSAGE_SIZE"]) == MAX_MESSAGE_BYTES
    assert load_cluster_settings(config.applications[0].args).routers == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"api-key": "s3cret"}, "Set MOERAY_API_KEY on the head"),
        ({"http-port": 80}, "http_port has no effect"),
        ({"router": 2}, "does not exist: 'router'"),
        ({"routers": 0}, "routers: Input should be greater"),
    ],
)
def test_bad_arguments_in_a_serve_config_are_named(arguments, message):
    with pytest.raises(StartupError, match=message):
        load_cluster_settings(arguments)


def test_the_ray_service_has_valid_pods_and_the_same_serve_config(monkeypatch):
    spec, expected = read("rayservice.yaml")["spec"], read("serve.yaml")
    cluster = spec["rayClusterConfig"]
    for group in cluster["headGroupSpec"], *cluster["workerGroupSpecs"]:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.34", strict=True)
    assert f"\nray=={cluster['rayVersion']}\n" in (ROOT / "constraints.txt").read_text()

    del expected["applications"][0]["args"]
    assert yaml.safe_load(spec["serveConfigV2"]) == expected | {"proxy_location": "EveryNode"}
    (head,) = cluster["headGroupSpec"]["template"]["spec"]["containers"]
    for variable in head["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    settings = load_cluster_settings({})
    assert (settings.nodes, settings.routers, settings.expert_replicas) == (3, 2, 2)


def test_the_ray_service_serves_both_ports_and_gives_workers_a_token_and_a_disk():
    cluster = read("rayservice.yaml")["spec"]["rayClusterConfig"]
    (head,) = cluster["headGroupSpec"]["template"]["spec"]["containers"]
    served = {p["containerPort"] for p in head["ports"] if re.match("serve(-|$)", p["name"])}
    assert served == {8000, 9000}
    token = {"secretRef": {"name": "moeray-hub", "optional": True}}
    assert token in head["envFrom"]
    (home,) = re.findall(r"^WORKDIR (.*)", (ROOT / "cluster/Dockerfile").read_text(), re.M)
    for group in cluster["workerGroupSpecs"]:
        pod = group["template"]["spec"]
        (worker,), (volume,) = pod["containers"], pod["volumes"]
        assert token in worker["envFrom"]
        assert worker["volumeMounts"] == [{"name": volume["name"], "mountPath": f"{home}/.cache"}]


def test_the_image_is_built_from_the_files_that_the_launcher_installs():
    copies = re.findall(r"^COPY (.*) \S+$", (ROOT / "cluster/Dockerfile").read_text(), re.M)
    assert {"cluster", *" ".join(copies).split()} == {*read("local.yaml")["file_mounts"].values()}


def test_the_alerts_pass_their_unit_tests_and_each_has_advice():
    require_programs("promtool")
    command = "promtool", "test", "rules", "alerts.test.yaml"
    subprocess.run(command, cwd=ROOT / "cluster/monitoring", check=True)
    (group,) = read("monitoring/alerts.yaml")["groups"]
    cases = [
        c for test in read("monitoring/alerts.test.yaml")["tests"] for c in test["alert_rule_test"]
    ]
    advice = re.findall(r"^## (\w+)", (ROOT / "docs/alerts.md").read_text(), re.M)
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == {*advice}
    assert [rule["alert"] for rule in group["rules"]] == advice
