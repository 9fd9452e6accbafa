"""The real `ray up` and `ray down`, with the shipped files, on a head and two workers.

The tests run in order on one cluster. MOERAY_TEST_MODEL names a checkpoint's folder to serve in
place of the tiny model.
"""

import os
import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event

import httpx
import pytest
import yaml

from moeray import Client, MoerayError, Unauthenticated
from tests.support.hosts import CHECKOUT, Network, require_hosts, write_program
from tests.support.local import bits, local_server
from tests.support.requests import REQUESTS
from tests.support.served import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

STREAMS = [request | {"max_tokens": 12} for request in REQUESTS[:6]]
HUB_TOKEN = "hf_madeUpForThisTest"
_NOT_LOGS = shutil.ignore_patterns("sockets", "session_latest", "*.json")


@dataclass
class Cluster:
    network: Network
    expected: list

    def launcher(self, command, arguments=""):
        return self.network.operator.run(
            f"cd moeray; ~/.moeray/venv/bin/ray {command} cluster/local.yaml {arguments}", 800
        )

    def up(self):
        assert "moeray is serving" in self.launcher("up -y")
        self.launcher("rsync-down", "'~/.moeray/*_key' ~/.ssh/")
        head, fetched = self.network.head, self.network.operator.home / ".ssh"
        self.keys = {n: (fetched / n).read_text().strip() for n in ("api_key", "admin_key")}
        self.client = self.connect(f"{head.address}:9000")

    def connect(self, address):
        return Client(address, timeout=600, **self.keys)

    def get(self, address, path):
        headers = {"Authorization": f"Bearer {self.keys['api_key']}"}
        return httpx.get(
            f"http://{address}{path}", headers=headers, trust_env=False, timeout=30
        ).raise_for_status()

    def routers(self):
        """Their HTTP addresses, as Prometheus learns them."""
        return self.get(f"{self.network.head.address}:8000", "/metrics/targets").json()[0][
            "targets"
        ]

    def answers(self, client):
        def ask(request):
            options = dict(request)
            return bits(client.generate(options.pop("token_ids"), **options))

        with ThreadPoolExecutor(len(STREAMS)) as threads:
            return list(threads.map(ask, STREAMS))

    def is_whole(self, hosts, routers=2):
        """One ready actor is on each of `hosts`, and every expert has two."""
        try:
            with Client(f"{self.network.head.address}:9000", timeout=3, **self.keys) as client:
                status = client.status()
        except MoerayError:
            return False
        actors = sorted((actor.node, actor.state) for actor in status.actors)
        wanted = sorted((host.address, "ready") for host in hosts)
        return (actors, len(status.routers)) == (wanted, routers) and status.fewest_replicas >= 2

    @contextmanager
    def traffic_besides(self, host):
        """Load on the routers of the other hosts, on which no request may fail or change."""
        others = [
            a.partition(":")[0] for a in self.routers() if not a.startswith(f"{host.address}:")
        ]
        done = Event()

        def keep_asking(node):
            with self.connect(f"{node}:31500") as client:  # the first of Serve's ports for replicas
                while not done.wait(0.5):  # the pause leaves CPU time for the repair
                    assert self.answers(client) == self.expected

        assert others
        with ThreadPoolExecutor() as threads:
            streams = [threads.submit(keep_asking, node) for node in others]
            try:
                wait_until(lambda: self.client.status().requests_running)
                yield
            finally:
                done.set()
            for stream in streams:
                stream.result()


def edit(path, **changes):
    text = path.read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, str(new))
    path.write_text(text)


@pytest.fixture(scope="module")
def cluster(folder):
    require_hosts()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as root:
        model = os.environ.get("MOERAY_TEST_MODEL") or shutil.copytree(folder, Path(root, "model"))
        with local_server(model) as alone:
            expected = list(map(bits, alone.generate_all(STREAMS)))
        network = Network(Path(root))
        head, checkout = network.head, network.operator.home / "moeray"
        shutil.copytree(CHECKOUT, checkout, ignore=shutil.ignore_patterns(".*", "__pycache__"))
        edit(
            checkout / "cluster/local.yaml",
            HEAD_ADDRESS=head.address,
            WORKER_ADDRESSES=", ".join(host.address for host in network.workers),
            SSH_USER="root",
        )
        (network.operator.home / ".ssh").mkdir()
        shutil.copy(network.key, network.operator.home / ".ssh/moeray")
        (checkout / "cluster/hf_token").write_text(f"{HUB_TOKEN}\n")
        config = yaml.safe_load((path := checkout / "cluster/serve.yaml").read_text())
        small = {"model": str(model), "kv-cache-gib": 0.25, "rebalance-interval": 5}
        config["applications"][0]["args"] |= small
        path.write_text(yaml.safe_dump(config))
        write_program(
            head.home / ".moeray/venv/bin/docker", '#!/bin/sh\necho "$@" >>~/docker.log\n'
        )
        with network:
            cluster = Cluster(network, expected)
            try:
                cluster.up()
                yield cluster
            finally:
                if logs := os.environ.get("MOERAY_TEST_LOGS"):
                    for host in head, *network.workers:
                        kept = Path(logs, host.folder.name)
                        with suppress(FileNotFoundError):  # Ray never started there
                            shutil.copytree(host.folder / "tmp/ray", kept, ignore=_NOT_LOGS)


def test_it_serves_the_same_bits_as_one_machine(cluster):
    network = cluster.network
    assert cluster.answers(cluster.client) == cluster.expected
    wait_until(lambda: cluster.is_whole([network.head, *network.workers]), 120)
    status = cluster.client.status()
    assert status.survives_node_loss
    assert sorted(actor.link for actor in status.actors) == [*["object-store"] * 2, "shared-memory"]


def test_both_routers_are_found_and_their_load_is_added_up(cluster):
    def counted(address):
        lines = cluster.get(address, "/metrics").text.splitlines()
        return sum(int(n.split()[1]) for n in lines if n.startswith("moeray_expert_tokens_total"))

    def have_both_served():  # the proxy may have found the second only after the first requests
        assert cluster.answers(cluster.client) == cluster.expected
        return all(map(counted, cluster.routers()))

    wait_until(lambda: len(cluster.routers()) == 2)
    wait_until(have_both_served)
    counts = list(map(counted, cluster.routers()))
    wait_until(lambda: cluster.client.load().expert_tokens.sum() == sum(counts))


def test_every_door_needs_a_key(cluster):
    head = cluster.network.head
    with Client(f"{head.address}:9000") as client, pytest.raises(Unauthenticated):
        client.generate("a")
    with (
        Client(f"{head.address}:9000", admin_key=cluster.keys["api_key"]) as client,
        pytest.raises(Unauthenticated),
    ):
        client.status()
    for address in [f"{head.address}:8000", *cluster.routers()]:
        assert httpx.get(f"http://{address}/metrics", trust_env=False).status_code == 401
    jobs = "import httpx; print(httpx.get('http://127.0.0.1:8265/api/jobs/').status_code)"
    assert head.run(f'http_proxy= .moeray/venv/bin/python -c "{jobs}"') == "401\n"
    for name in "api_key", "admin_key", "grafana_password":
        secret = head.home / ".moeray" / name
        assert secret.stat().st_mode & 0o077 == 0
        assert head.run(f"grep -rlF {secret.read_text().strip()} /tmp/ray/session_2* || true") == ""


def test_every_actor_has_the_hubs_token_and_no_log_or_command_line_does(cluster):
    hosts = {host.address: host for host in cluster.network.hosts[1:]}
    read_token = ".moeray/venv/bin/python -c 'import huggingface_hub as h; print(h.get_token())'"
    for actor in cluster.client.status().actors:
        host = hosts[actor.node]
        # The actor's title has overwritten the environment that /proc shows, so take its parent's.
        raylets = f"/proc/$(ps -o ppid= {actor.pid} | xargs)/environ"
        assert (
            host.run(f"env $(grep -z ^HF_ {raylets} | xargs -0) {read_token}") == f"{HUB_TOKEN}\n"
        )
        assert host.run("stat -c %a .moeray/source/cluster/hf_token") == "600\n"
        assert host.run(f"grep -rlF {HUB_TOKEN} /tmp/ray/session_2* || true") == ""
        assert HUB_TOKEN not in " ".join(host.programs())


def victim_of(cluster):
    """A worker that has a router. Two routers on three nodes leave at least one."""
    wait_until(lambda: len(cluster.routers()) == 2)
    nodes = {address.partition(":")[0] for address in cluster.routers()}
    victim = next(host for host in cluster.network.workers if host.address in nodes)
    return victim, [host for host in cluster.network.hosts[1:] if host is not victim]


def test_a_worker_is_cut_off_for_a_while(cluster):
    victim, others = victim_of(cluster)
    with cluster.traffic_besides(victim):
        cluster.network.set_cable(victim, "down")
        Event().wait(6)
        cluster.network.set_cable(victim, "up")
        wait_until(lambda: cluster.is_whole([victim, *others]), 300)
    assert cluster.answers(cluster.client) == cluster.expected


@pytest.mark.parametrize("fault", ["powered off", "cut off"])
def test_a_worker_is_given_up_and_comes_back(cluster, fault):
    network, (victim, others) = cluster.network, victim_of(cluster)
    with cluster.traffic_besides(victim):
        network.set_cable(victim, "down")  # so that it says no goodbyes
        if fault == "powered off":
            victim.power_off()
        wait_until(lambda: any(cluster.is_whole([*others, twice]) for twice in others), 300)
        assert cluster.answers(cluster.client) == cluster.expected
        network.power_on(victim) if fault == "powered off" else network.set_cable(victim, "up")
        wait_until(lambda: cluster.is_whole([victim, *others]), 500)


def test_scaling(cluster):
    head, *workers = hosts = cluster.network.hosts[1:]
    with cluster.traffic_besides(cluster.network.operator):
        cluster.client.scale(6)
        wait_until(lambda: cluster.is_whole(hosts * 2), 120)
        demand = "{'CPU': 1}: 6 from request_resources"
        wait_until(lambda: demand in head.run(".moeray/venv/bin/ray status"))
        cluster.client.scale(3)
        wait_until(lambda: cluster.is_whole([head, *workers]), 120)


def test_the_routers_and_the_supervisor_write_to_rays_logs(cluster):
    def logged_by(process):
        files = f"grep -l '^:actor_name:{process}' /tmp/ray/session_latest/logs/worker-*.err"
        script = f"{files} | xargs -r grep -hE '^[-0-9]{{10}} [:.0-9]{{12}} INFO ' || true"
        return "".join(host.run(script) for host in cluster.network.hosts[1:])

    assert logged_by("ServeReplica").count("\n") >= len(STREAMS)
    assert "Scaled from 3 to 6 actors" in logged_by("Supervisor")


def test_down_leaves_nothing(cluster):
    hosts = cluster.network.hosts[1:]
    cluster.launcher("down -y")
    with suppress(AssertionError):
        wait_until(lambda: not any(host.programs() for host in hosts), 60)
    assert "\n".join(program for host in hosts for program in host.programs()) == ""
    calls = (hosts[0].home / "docker.log").read_text().splitlines()
    assert [call.partition(".yaml ")[2] for call in calls[1:]] == ["up --detach", "down"]


@pytest.mark.extra
def test_up_works_again(cluster):
    hosts, keys = cluster.network.hosts[1:], cluster.keys
    cluster.up()
    assert cluster.keys == keys
    assert cluster.answers(cluster.client) == cluster.expected
    wait_until(lambda: cluster.is_whole(hosts), 120)
