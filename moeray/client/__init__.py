"""The gRPC clients. They load neither torch nor Ray."""

from moeray.client.clients import AsyncClient, Client

__all__ = ["AsyncClient", "Client"]
