"""Every query of the dashboard and of the alerts, on a real Prometheus that scrapes a server."""

import json
import math
import re

import httpx
import pytest

from tests.support.prometheus import DASHBOARD, query, running_prometheus, scrapes
from tests.support.served import wait_until

pytestmark = pytest.mark.slow

PANELS = [panel for panel in json.loads(DASHBOARD.read_text())["panels"] if "targets" in panel]
MAY_BE_ZERO = "Experts with no live copy", "Alerts firing", "Queue and errors", "KV cache"


@pytest.fixture(scope="module")
def prometheus(server, tmp_path_factory):
    with running_prometheus(tmp_path_factory.mktemp("prometheus"), server.url) as url:
        wait_until(lambda: scrapes(url))
        for _ in range(2):
            server.client.generate("The same words again. " * 9, max_tokens=50, ignore_eos=True)
        seen = scrapes(url)
        wait_until(lambda: scrapes(url) > seen + 1)
        yield url


def results(prometheus, panel):
    queries = (re.sub(r"\$\w+", "5m", target["expr"]) for target in panel["targets"])
    return [query(prometheus, expression) for expression in queries]


@pytest.mark.parametrize("panel", PANELS, ids=lambda panel: panel["title"])
def test_each_panel_has_sensible_data(prometheus, panel):
    unit, found = (
        panel.get("fieldConfig", {}).get("defaults", {}).get("unit"),
        results(prometheus, panel),
    )
    values = [value for series in found for _, value in series]
    assert all(found)
    assert all(0 <= value < {"percentunit": 1, "s": 60}.get(unit, math.inf) for value in values)
    assert any(values) or panel["title"] in MAY_BE_ZERO
    for target, series in zip(panel["targets"], found, strict=True):
        named = set(re.findall(r"{{(\w+)}}", target.get("legendFormat", "")))
        assert all(named <= labels.keys() for labels, _ in series)


def test_the_heat_map_has_each_experts_share_of_its_layer(prometheus):
    (panel,) = [panel for panel in PANELS if panel["type"] == "heatmap"]
    (cells,) = results(prometheus, panel)
    assert len({(labels["layer"], labels["expert"]) for labels, _ in cells}) == 2 * 8
    assert sum(value for labels, value in cells if labels["layer"] == "1") == pytest.approx(8)


def test_each_alert_reads_metrics_that_exist_and_is_quiet(prometheus):
    (group,) = httpx.get(f"{prometheus}/api/v1/rules").json()["data"]["groups"]
    for rule in group["rules"]:
        assert rule["health"] == "ok"
        assert query(prometheus, rule["query"]) == []
        names = re.findall(r"moeray_\w+|\bup\b", rule["query"])
        assert names
        assert all(query(prometheus, name) for name in names)
