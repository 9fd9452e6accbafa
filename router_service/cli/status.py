"""`moeray status`."""

import json
from dataclasses import asdict

from moeray.client import DEFAULT_ADDRESS, Client
from router_service.cli.flags import AsJson, Server
from router_service.cli.terminal import show_result
from router_service.cli.views import actor_table, describe_status


def status(server: Server = DEFAULT_ADDRESS, as_json: AsJson = False) -> None:
    """Show a running server's model and expert actors."""
    with Client(server, timeout=10) as client:
        state = client.status()
    if as_json:
        print(json.dumps(asdict(state), indent=2))
        return
    print(describe_status(state))
    show_result(actor_table(state))
