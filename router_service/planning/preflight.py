"""Finds what would stop a server from starting, where it can before weights download."""

from collections.abc import Callable
from dataclasses import replace

from moeray.checkpoint.layout import verify
from moeray.checkpoint.tensors import Checkpoint
from moeray.preflight import check_model, describe_model, fix_version
from router_service.planning.devices import fit_to_devices
from router_service.planning.plan import Devices, Plan
from router_service.settings import Settings


def plan_server(settings: Settings, count_devices: Callable[[], Devices] = Devices) -> Plan:
    """`count_devices` may wait for Ray to start, so it is called as late as it can be."""
    model = describe_model(settings)
    plan = fit_to_devices(model, settings, count_devices())
    check_model(model)
    if not model.files.at_hand():
        verify(Checkpoint.open(model.files.fetch()), model.spec)
    return replace(plan, model=fix_version(model))
