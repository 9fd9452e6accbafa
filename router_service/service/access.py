"""Who may call what."""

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
    """A proxy on this machine can pass anyone on to loopback, and an API key hints at one."""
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
    """Each check takes the value of the Authorization header."""

    def __init__(self, settings: Settings) -> None:
        self._api, self._admin = settings.api_key, settings.admin_key

    def check_user(self, header: str | None) -> None:
        if not _opens(self._api, header):
            raise Unauthenticated(_REFUSALS["api"])

    def check_admin(self, header: str | None) -> None:
        if not _opens(self._admin, header):
            raise Unauthenticated(_REFUSALS["admin"])


def _opens(key: SecretStr | None, header: str | None) -> bool:
    if key is None:
        return True
    scheme, _, given = (header or "").partition(" ")
    matches = hmac.compare_digest(given.strip().encode(), key.get_secret_value().encode())
    return matches and scheme.lower() == "bearer"
