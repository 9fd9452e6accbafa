"""Decides who may call what, from the API key and the admin key."""

import hmac
import ipaddress
import secrets

from pydantic import SecretStr

from moeray.errors import StartupError, Unauthenticated
from router_service.settings import Settings

_REFUSALS = {
    "api": "This server needs its API key, sent as 'Authorization: Bearer KEY'.",
    "admin": "This needs the server's admin key. A server that has an API key, or listens beyond "
    "loopback, must have been started with --admin-key.",
}


def secure_settings(settings: Settings, address: str) -> Settings:
    """Returns settings that are safe for a server which listens at `address`.

    Without an admin key, only a loopback server with no API key leaves its admin service open. A
    proxy on this machine can pass anyone on to loopback, and an API key hints at one. Every other
    server gets a random admin key.
    """
    is_local = ipaddress.ip_address(address).is_loopback
    if not (is_local or settings.api_key or settings.allow_open_access):
        raise StartupError(
            f"Anyone who can reach {address} could use this server. Set --api-key or "
            "MOERAY_API_KEY, or pass --allow-open-access."
        )
    if settings.admin_key or (is_local and not settings.api_key):
        return settings
    return settings.model_copy(update={"admin_key": SecretStr(secrets.token_hex(32))})


class Access:
    """The checks of a request's key. Each takes the value of the Authorization header."""

    def __init__(self, settings: Settings) -> None:
        self._api_key = settings.api_key
        self._admin_key = settings.admin_key

    def check_user(self, header: str | None) -> None:
        if not _has_key(self._api_key, header):
            raise Unauthenticated(_REFUSALS["api"])

    def check_admin(self, header: str | None) -> None:
        if not _has_key(self._admin_key, header):
            raise Unauthenticated(_REFUSALS["admin"])


def _has_key(key: SecretStr | None, header: str | None) -> bool:
    if key is None:
        return True
    scheme, _, given = (header or "").partition(" ")
    matches = hmac.compare_digest(given.strip().encode(), key.get_secret_value().encode())
    return matches and scheme.lower() == "bearer"
