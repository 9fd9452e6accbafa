"""Prints the Grafana dashboard. `make dashboard` saves it where Grafana finds it.

A large model has over 12,000 experts, so no panel draws a line for each: the two that show experts
ask about one instant. Every router reports on the whole pool, so its gauges are joined by `max`.
"""

from grafana_foundation_sdk.builders import common, dashboard, heatmap, stat, table, timeseries
from grafana_foundation_sdk.builders.prometheus import Dataquery
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import BigValueColorMode, DataSourceRef
from grafana_foundation_sdk.models.dashboard import DataTransformerConfig, VariableOption
from grafana_foundation_sdk.models.heatmap import HeatmapColorMode
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

PROMETHEUS = DataSourceRef(type_val="prometheus", uid="prometheus")
TOKENS = "sum by (layer, expert) (rate(moeray_expert_tokens_total[$window]))"
# 1 is an even share. The second term keeps an idle server's map from being 0 / 0.
SHARE = f"{TOKENS} / on (layer) group_left clamp_min(avg by (layer) ({TOKENS}), 1e-9)"


def rate(metric: str, by: str = "") -> str:
    return f"sum by ({by}) (rate(moeray_{metric}[$__rate_interval]))"


def quantile(share: float, metric: str, by: str = "") -> str:
    return f"histogram_quantile({share}, {rate(f'{metric}_bucket', f'le, {by}'.strip(', '))})"


def rows(query: str) -> Dataquery:
    return Dataquery().ref_id("A").expr(query).instant().format(PromQueryFormat.TABLE)


def step(name: str, **options: object) -> DataTransformerConfig:
    return DataTransformerConfig(id_val=name, options=options)


def as_numbers(*fields: str) -> DataTransformerConfig:
    conversions = [{"targetField": field, "destinationType": "number"} for field in fields]
    return step("convertFieldType", conversions=conversions)


def sort(field: str, descending: bool = False) -> DataTransformerConfig:
    return step("sortBy", sort=[{"field": field, "desc": descending}])


def figure(title: str, query: str) -> stat.Panel:
    panel = stat.Panel().title(title).datasource(PROMETHEUS).span(4).height(3)
    last = common.ReduceDataOptions().calcs(["lastNotNull"])
    panel.reduce_options(last).color_mode(BigValueColorMode.NONE)
    return panel.with_target(Dataquery().ref_id("A").expr(query).instant())


def graph(title: str, unit: str, lines: dict[str, str]) -> timeseries.Panel:
    """`lines` has a query for each legend."""
    panel = timeseries.Panel().title(title).datasource(PROMETHEUS).unit(unit).min(0)
    for name, (legend, query) in zip("ABCD", lines.items(), strict=False):
        panel.with_target(Dataquery().ref_id(name).expr(query).range().legend_format(legend))
    legend_options = common.VizLegendOptions().show_legend(True)
    return panel.legend(legend_options).span(8).height(7)


def latency(title: str, metric: str) -> timeseries.Panel:
    return graph(title, "s", {"median": quantile(0.5, metric), "95%": quantile(0.95, metric)})


def listing(title: str, query: str, value: str, *steps: DataTransformerConfig) -> table.Panel:
    tidy = step("organize", excludeByName={"Time": True}, renameByName={"Value": value})
    panel = table.Panel().title(title).datasource(PROMETHEUS).with_target(rows(query))
    return panel.transformations([*steps, tidy]).min_width(50)


def heat_map() -> heatmap.Panel:
    colours = heatmap.HeatmapColorOptions().mode(HeatmapColorMode.SCHEME).scheme("Inferno")
    matrix = step("groupingToMatrix", rowField="expert", columnField="layer", valueField="Value")
    return (
        heatmap.Panel()
        .title("Load by layer (rows) and expert (columns)")
        .description("Tokens over the last $window. 1 is an even share of the layer's.")
        .datasource(PROMETHEUS)
        .with_target(rows(SHARE))
        .transformations([as_numbers("layer", "expert"), sort("layer"), sort("expert"), matrix])
        .calculate(False)
        .cell_gap(0)
        .color(colours.steps(64).min(0).max(4))
        .y_axis(heatmap.YAxisConfig().reverse(True))
        .show_legend()
        .span(18)
        .height(13)
    )


SECTIONS = {
    "Now": [
        figure("Routers", 'sum(up{job="moeray"})'),
        figure("Actors ready", 'max(moeray_actors{state="ready"})'),
        figure("Experts with no live copy", "max(moeray_experts_missing)"),
        figure("Imbalance", "max(moeray_load_imbalance)").decimals(2),
        figure("Tokens generated a second", rate("generation_tokens_total")).decimals(0),
        figure("Alerts firing", 'count(ALERTS{alertstate="firing"}) or vector(0)'),
    ],
    "Experts": [
        heat_map(),
        listing("Hottest experts", f"topk(20, {SHARE})", "share", sort("Value", descending=True))
        .span(6)
        .height(13),
    ],
    "Actors": [
        graph("Busy time", "percentunit", {"{{actor}}": rate("actor_busy_seconds_total", "actor")}),
        graph("Assignments a second", "short", {"{{actor}}": rate("actor_rows_total", "actor")}),
        listing(
            "Actors",
            "max by (actor, node, device, state) (moeray_actor_experts)",
            "experts",
            as_numbers("actor"),
            sort("actor"),
        )
        .span(8)
        .height(7),
        graph("Imbalance", "short", {"busiest over ideal": "max(moeray_load_imbalance)"}).min(1),
        graph(
            "Round trips, 95%",
            "s",
            {"{{actor}}": quantile(0.95, "actor_round_trip_seconds", "actor")},
        ),
        graph(
            "States and failovers",
            "short",
            {
                "{{state}}": "max by (state) (moeray_actors)",
                "failovers": "sum(increase(moeray_failovers_total[$__rate_interval]))",
            },
        ),
    ],
    "Requests": [
        graph(
            "Tokens a second",
            "short",
            {
                "generated": rate("generation_tokens_total"),
                "read": rate("prompt_tokens_total"),
                "read from the cache": rate("prefix_cache_hits_total"),
            },
        ),
        graph(
            "Queue and errors",
            "short",
            {
                "running": "sum(moeray_num_requests_running)",
                "waiting": "sum(moeray_num_requests_waiting)",
                "refused a second": rate("requests_refused_total"),
                "status {{status}} a second": rate("request_errors_total", "status"),
            },
        ),
        graph("KV cache", "percentunit", {"{{instance}}": "moeray_kv_cache_usage_perc"}),
        latency("First token", "time_to_first_token_seconds"),
        latency("Between tokens", "inter_token_latency_seconds"),
        latency("Whole answers", "e2e_request_latency_seconds"),
    ],
}


def build() -> dashboard.Dashboard:
    usual = VariableOption(text="5m", value="5m")
    window = dashboard.IntervalVariable("window").label("Experts' load over").values("1m,5m,15m,1h")
    rebalances = (
        dashboard.AnnotationQuery()
        .name("Rebalances")
        .datasource(PROMETHEUS)
        .enable(True)
        .icon_color("orange")
        .expr("max(changes(moeray_rebalances_total[1m])) > 0")
        .step("15s")
        .title_format("Rebalance")
    )
    board = dashboard.Dashboard("moeray").uid("moeray").time("now-1h", "now").refresh("30s")
    board.with_variable(window.current(usual)).annotation(rebalances)
    for title, panels in SECTIONS.items():
        board.with_row(dashboard.Row(title))
        for panel in panels:
            board.with_panel(panel)
    return board


if __name__ == "__main__":
    print(JSONEncoder(sort_keys=True, indent=1).encode(build().build()))
