"""The server's settings. Flags, environment variables and the YAML file all derive from them."""

import os
import re
from collections.abc import Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar

import yaml
from pydantic import AfterValidator, Field, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from expert_actors.table import PoolSettings
from moeray.errors import StartupError
from moeray.settings import EngineSettings
from moeray.validation import describe

MAX_ACTORS = 1024

Kind = TypeVar("Kind", bound="Settings")


def _fit_for_a_header(key: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]+", key.get_secret_value()):
        raise ValueError("it must be printable ASCII, without spaces, and not empty")
    return key


Key = Annotated[SecretStr, AfterValidator(_fit_for_a_header)]


class Settings(BaseSettings, EngineSettings):
    """The engine's settings, and those of the pool and of the APIs around it."""

    model_config = SettingsConfigDict(
        env_prefix="MOERAY_", env_ignore_empty=True, frozen=True, allow_inf_nan=False
    )

    served_model_name: str | None = Field(
        None, min_length=1, description="The model's name in the API. By default, MODEL."
    )
    expert_actors: int | None = Field(
        None,
        ge=1,
        le=MAX_ACTORS,
        description="How many actors share the experts. By default one per GPU, or else per "
        "node, and at least two.",
    )
    cpu_actors: int = Field(
        0,
        ge=0,
        lt=MAX_ACTORS,
        description="How many of them run on CPUs, beside those on GPUs. Implies --mixed-devices.",
    )
    mixed_devices: bool = Field(
        False, description="Admit actors whose devices round differently, and give up same bits."
    )
    gpu_memory_gib: float | None = Field(
        None,
        gt=0,
        le=1e6,
        description="The most of each GPU for weights and the KV cache. By default, 80%.",
    )
    expert_replicas: int = Field(
        1, ge=1, description="The fewest actors for each expert, on different nodes if possible."
    )
    actor_memory_gib: float | None = Field(
        None,
        gt=0,
        le=1e6,
        description="The most memory for one actor's experts. By default, the actors of a node "
        "or of a GPU share 80% of its memory.",
    )
    rebalance: bool = Field(True, description="Move experts when the load calls for it.")
    rebalance_interval: float = Field(
        30, ge=0.1, description="Seconds between reviews of the balance and of the pool's size."
    )
    min_actors: int | None = Field(
        None,
        ge=1,
        description="The fewest actors to scale or drain down to. By default, autoscaling keeps "
        "enough to survive losing one.",
    )
    max_actors: int | None = Field(
        None, ge=1, le=MAX_ACTORS, description="Scale by the actors' busy time, up to this many."
    )
    failover_timeout: float = Field(
        60,
        gt=0,
        description="Seconds that requests wait for a repair that makes no progress.",
    )
    link: Literal["auto", "object-store"] = Field(
        "auto", description="How the router reaches actors. auto uses shared memory within a node."
    )
    share_experts: bool = Field(
        True, description="Let the actors of a node run each other's experts, from one copy."
    )
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    grpc_port: int = Field(9000, ge=0, lt=65535, description="The gRPC port. 0 takes a free one.")
    http_port: int = Field(8000, ge=0, lt=65535, description="The HTTP port. 0 takes a free one.")
    api_key: Key | None = Field(None, description="What clients must send as a bearer token.")
    admin_key: Key | None = Field(
        None,
        description="The same for the admin service. Without it, that is open only on a loopback "
        "server that has no API key.",
    )
    allow_open_access: bool = Field(False, description="Listen beyond loopback without an API key.")
    allowed_origins: str | None = Field(
        None,
        description="The web pages that may call the HTTP API, such as http://localhost:3000, "
        "with commas between them. * allows any.",
    )
    shutdown_timeout: float = Field(
        30, ge=0, le=86400, description="Seconds that running requests get to finish after SIGTERM."
    )
    micro_batches: int | None = Field(
        None,
        ge=1,
        le=8,
        description="Cut each step into this many, which overlap attention with the experts. By "
        "default, as many as prove fastest.",
    )
    max_waiting: int = Field(256, ge=0, le=65536, description="How many more requests may queue.")
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        "info", description="info logs each request and each change to the pool."
    )
    ray_address: str | None = Field(
        None, description="The Ray cluster to use. By default, moeray starts a private one."
    )

    @property
    def origins(self) -> list[str]:
        """`allowed_origins`, as browsers write them."""
        given = (self.allowed_origins or "").replace(",", " ").split()
        return [origin.lower().rstrip("/") for origin in given]

    def pool(self, gpus: int, nodes: int = 1) -> PoolSettings:
        devices = max(gpus or nodes, 2) + self.cpu_actors
        usual = max(devices, self.expert_replicas, self.min_actors or 1)
        names = {field.name for field in fields(PoolSettings)}
        return replace(
            PoolSettings(**self.model_dump(include=names)),
            expert_actors=self.expert_actors or min(usual, self.max_actors or MAX_ACTORS),
            cpu_actors=self.cpu_actors if gpus else None,
            mixed_devices=self.mixed_devices or self.cpu_actors > 0,
        )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        most = self.expert_actors or self.max_actors or MAX_ACTORS
        if self.grpc_port == self.http_port != 0:
            raise ValueError("the gRPC and HTTP ports must differ")
        if self.api_key and self.api_key == self.admin_key:
            raise ValueError("admin_key must differ from api_key")
        if not all(re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*]+", o) for o in self.origins):
            raise ValueError("allowed_origins must be * or such as http://localhost:3000")
        if self.expert_replicas > most:
            raise ValueError("expert_replicas cannot be more than expert_actors")
        if not (self.min_actors or 1) <= most <= (self.max_actors or MAX_ACTORS):
            raise ValueError("expert_actors must lie between min_actors and max_actors")
        if self.cpu_actors and (self.device == "cpu" or self.cpu_actors >= most):
            raise ValueError("cpu_actors must leave at least one of expert_actors on a GPU")
        return self


class ClusterSettings(Settings):
    """What a Serve config gives. It has the addresses itself, in Serve's own options."""

    routers: int = Field(1, ge=1, description="How many routers share the pool, one to a node.")
    nodes: int | None = Field(None, ge=1, description="How many nodes to wait for at the start.")


def load_settings(flags: dict[str, Any], config: Path | None = None) -> Settings:
    """Flags come first, then the file, then the environment."""
    return _validate(Settings, (_read_config(config) if config else {}) | flags)


def load_cluster_settings(arguments: Mapping[str, Any]) -> ClusterSettings:
    given = _by_name(ClusterSettings, arguments, "The Serve config")
    if keys := given.keys() & {"api_key", "admin_key"}:
        raise StartupError(f"Serve logs its config. Set MOERAY_{min(keys).upper()} on the head.")
    if unused := given.keys() & {"host", "grpc_port", "http_port", "ray_address"}:
        raise StartupError(f"{min(unused)} has no effect here. Use Serve's own options.")
    return _validate(ClusterSettings, given | {"ray_address": "auto"})


def _validate(kind: type[Kind], given: dict[str, Any]) -> Kind:
    for name in "api_key", "admin_key":  # as when a secret was not found, which must not open up
        if given.get(name, os.environ.get(f"MOERAY_{name.upper()}", "unset")) in ("", None):
            raise StartupError(f"Bad setting: {name}: it is given, but empty.")
    try:
        return kind(**given)
    except ValidationError as error:
        raise StartupError(f"Bad setting: {describe(error)}") from None


def _read_config(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:  # its own message quotes the line, which may have a key
        mark = getattr(error, "problem_mark", None)
        raise StartupError(
            f"{path} is not valid YAML{f', at line {mark.line + 1}' if mark else ''}."
        ) from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold lines such as 'expert_actors: 2'.")
    return _by_name(Settings, content, str(path))


def _by_name(kind: type[Settings], content: Mapping[Any, Any], source: str) -> dict[str, Any]:
    values = {str(name).replace("-", "_"): value for name, value in content.items()}
    if unknown := values.keys() - kind.model_fields:
        raise StartupError(f"{source} has a setting that does not exist: {min(unknown)!r}.")
    return values
