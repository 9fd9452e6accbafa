"""The gRPC clients. They load neither torch nor Ray."""

from moeray.client.aio import AsyncClient
from moeray.client.base import DEFAULT_ADDRESS
from moeray.client.blocking import Client

__all__ = ["DEFAULT_ADDRESS", "AsyncClient", "Client"]
