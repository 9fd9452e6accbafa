"""Runs a real Prometheus with the shipped config, but scraping five times a second."""

import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx

from tests.support.requirements import require_programs

MONITORING = Path(__file__).parents[2] / "cluster/monitoring"
DASHBOARD = MONITORING / "grafana/dashboards/moeray.json"


@contextmanager
def running_prometheus(folder, server_url, api_key="none"):
    """Yields its URL."""
    require_programs("prometheus")
    config = (MONITORING / "prometheus.yaml").read_text().replace("15s", "200ms")
    (folder / "prometheus.yml").write_text(config.replace("http://127.0.0.1:8000", server_url))
    (folder / "api_key").write_text(api_key)
    shutil.copy(MONITORING / "alerts.yaml", folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
    command = ["prometheus", *flags, f"--web.listen-address={address}"]
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.DEVNULL) as process:
        try:
            yield f"http://{address}"
        finally:
            process.terminate()


def query(url, expression):
    """(labels, value) for each series. There are none while Prometheus starts."""
    try:
        reply = httpx.get(f"{url}/api/v1/query", params={"query": expression}, timeout=60)
    except httpx.ConnectError:
        return []
    if reply.status_code == 503:
        return []
    found = reply.raise_for_status().json()["data"]["result"]
    return [(series["metric"], float(series["value"][1])) for series in found]


def scrapes(url):
    return sum(n for _, n in query(url, "count_over_time(moeray_placement_version[1h])"))
