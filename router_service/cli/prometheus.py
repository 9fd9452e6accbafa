"""Reads the experts' load over some time from a Prometheus server."""

import re

import httpx
import numpy as np

from expert_actors.placement.measures import Loads
from moeray.errors import InvalidRequest, MoerayError, Unavailable

_METRIC = "moeray_expert_tokens_total"


def query_loads(url: str, window: str, layers: list[int], experts: int) -> Loads:
    """Returns each expert's tokens in `window`, summed over all routers and across restarts."""
    if not re.fullmatch(r"(\d+(ms|[smhdwy]))+", window):
        raise InvalidRequest(f"--window must be a duration such as 30m or 7d, not {window!r}.")
    query = f"sum by (layer, expert) (increase({_METRIC}[{window}]))"
    if "://" not in url:
        url = f"http://{url}"
    endpoint = url.rstrip("/") + "/api/v1/query"
    loads = np.zeros((len(layers), experts))
    try:
        response = httpx.get(endpoint, params={"query": query}, timeout=60, trust_env=False).json()
        if response["status"] != "success":
            raise MoerayError(f"Prometheus refused the query: {response['error']}")
        for series in response["data"]["result"]:
            layer = int(series["metric"]["layer"])
            expert = int(series["metric"]["expert"])
            if not (layer in layers and 0 <= expert < experts):
                raise MoerayError("Prometheus has the load of another model than the server's.")
            loads[layers.index(layer), expert] = float(series["value"][1])
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise Unavailable(f"Cannot reach Prometheus: {error}") from None
    except (LookupError, TypeError, ValueError):
        raise MoerayError("That address does not answer as Prometheus' API does.") from None
    if not loads.any():
        raise MoerayError(f"Prometheus has no growth of {_METRIC} in the last {window}.")
    return loads
