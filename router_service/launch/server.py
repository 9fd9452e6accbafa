"""Brings a whole server up, and takes it down again."""

import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

import psutil

from moeray import Client
from moeray.errors import MoerayError, StartupError
from router_service.launch.children import reap_children
from router_service.launch.logs import configure_logging
from router_service.launch.ports import Ports, check_listeners, hold_ports
from router_service.launch.ray_runtime import ray_runtime
from router_service.launch.signals import (
    Terminated,
    despite_rays_handler,
    ignore_stop_signals,
    interrupt_on_stop_signals,
    tell_workers_of_stop,
)
from router_service.launch.worker_setup import collect_garbage_rarely
from router_service.planning.budgets import require_memory_to_start
from router_service.planning.plan import Devices, Plan
from router_service.service.access import secure_settings
from router_service.settings import Settings


@dataclass(frozen=True)
class RunningServer:
    """A server that this process has started, and that is ready for requests."""

    ports: Ports
    logs: Path | None  # None on a cluster, which has its own
    settings: Settings

    def client(self) -> Client:
        api_key, admin_key = self.settings.api_key, self.settings.admin_key
        return Client(
            self.ports.grpc_address,
            api_key=api_key.get_secret_value() if api_key else None,
            admin_key=admin_key.get_secret_value() if admin_key else None,
        )

    def wait(self) -> NoReturn:
        """Blocks until a signal comes or a private Ray dies. Serve itself restarts the router."""
        children = psutil.Process().children()
        vital = {child.pid for child in children if child.name() in ("gcs_server", "raylet")}
        while not (ended := vital & reap_children()):
            time.sleep(1)
        raise MoerayError(f"Ray's process {min(ended)} has ended, and the server with it.")


@contextmanager
def running_server(settings: Settings, announce: Callable[[str], None]) -> Iterator[RunningServer]:
    """Serves for the length of the block. `announce` is told of each stage of the start."""
    configure_logging(settings.log_level)
    collect_garbage_rarely()
    interrupt_on_stop_signals()
    with ExitStack() as stack:
        ports = stack.enter_context(hold_ports(settings))
        settings = secure_settings(settings, ports.host)
        require_memory_to_start(settings)
        with _planning(settings) as wait_for_plan:
            announce(f"Starting Ray and checking {settings.model}")
            with despite_rays_handler():
                logs = stack.enter_context(ray_runtime(settings, ports))
            # This needs Ray's variables set.
            from router_service.launch.application import count_devices, deployed

            plan = wait_for_plan(count_devices())
        if plan.remark:
            announce(plan.remark)
        announce("Loading the weights (a first start also compiles the kernels)")
        wind_down = stack.enter_context(deployed(plan, settings, ports))
        stack.callback(ignore_stop_signals)
        check_listeners(ports, [] if settings.ray_address else _own_processes())
        try:
            yield RunningServer(ports, logs, settings)
        except Terminated:
            tell_workers_of_stop()
            interrupt_on_stop_signals()  # another signal cuts the wait short
            wind_down()
            raise


def _own_processes() -> list[int]:
    return [os.getpid(), *(child.pid for child in psutil.Process().children(recursive=True))]


@contextmanager
def _planning(settings: Settings) -> Iterator[Callable[[Devices], Plan]]:
    """Plans in a child, which loads torch while Ray starts, and takes that memory away with it."""
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    child = context.Process(target=_plan, args=(settings, theirs))

    def wait(devices: Devices) -> Plan:
        with suppress(ConnectionError):  # it has failed already
            ours.send(devices)
        try:
            outcome: Plan | MoerayError = ours.recv()
        except (ConnectionError, EOFError):
            raise StartupError("The process that checks the model ended unexpectedly.") from None
        if isinstance(outcome, MoerayError):
            raise outcome
        return outcome

    child.start()
    theirs.close()
    try:
        yield wait
    finally:
        child.kill()
        child.join()


def _plan(settings: Settings, parent: Connection) -> None:
    ignore_stop_signals()  # the parent decides
    from router_service.planning.preflight import plan_server

    try:
        parent.send(plan_server(settings, parent.recv))
    except MoerayError as error:
        parent.send(error)
    except Exception as error:
        parent.send(StartupError(f"Cannot use {settings.model!r}: {type(error).__name__}: {error}"))
