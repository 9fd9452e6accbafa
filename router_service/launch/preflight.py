"""Finds what would stop a server from starting, where it can before weights download."""

from collections.abc import Callable

from moeray.checkpoint.layout import verify
from moeray.checkpoint.tensors import Checkpoint
from router_service.api.preparer import read_sampling_defaults
from router_service.api.tokenizer import Tokenizer
from router_service.launch.devices import fit_to_devices
from router_service.launch.model import describe_model
from router_service.plan import Devices, Plan
from router_service.settings import Settings


def plan_server(settings: Settings, count_devices: Callable[[], Devices] = Devices) -> Plan:
    """`count_devices` may wait for Ray to start, so it is called as late as it can be."""
    model = describe_model(settings)
    files, spec = model.files, model.spec
    plan = fit_to_devices(model, settings, count_devices())
    if not (files.at_hand() or spec.saved_layer):  # or these faults would wait for the download
        Tokenizer(files.folder)
        read_sampling_defaults(files.folder)
        verify(Checkpoint.outline(files), model.spec)
    verify(Checkpoint.open(files.fetch()), model.spec)
    return plan
