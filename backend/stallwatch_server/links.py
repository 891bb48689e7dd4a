"""The address that links give, so that someone on another machine can open them."""

from __future__ import annotations

import contextlib
import ipaddress
import socket
from pathlib import Path

import psutil

from stallwatch_server.settings import Settings

_ROUTES = Path("/proc/net/route")


def url_of(host: str, port: int, scheme: str = "http") -> str:
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def public_url(settings: Settings, port: int) -> str:
    if settings.public_url:
        return settings.public_url
    scheme = "https" if settings.tls_cert else "http"
    with contextlib.suppress(ValueError):  # a name stays as it was given
        if (address := ipaddress.ip_address(settings.host)).is_unspecified:
            return url_of(_own_host(with_ipv6=address.version == 6), port, scheme)
    return url_of(settings.host, port, scheme)


def _own_host(with_ipv6: bool) -> str:
    """This machine's full name if that leads to it, or else an address of its own.

    A short name may mean nothing elsewhere, and many machines resolve their own to loopback.
    """
    own, name = _own_addresses(with_ipv6), socket.gethostname()
    with contextlib.suppress(OSError, UnicodeError):
        found = socket.getaddrinfo(name, None, flags=socket.AI_CANONNAME)
        if named := [address for address in own if address in {entry[4][0] for entry in found}]:
            full_name = found[0][3] or name
            return full_name if "." in full_name else named[0]
    return own[0] if own else name


def _own_addresses(with_ipv6: bool) -> list[str]:
    """IPv4 first, and there the default route's: the others may be a container's bridge."""
    families = (socket.AF_INET, socket.AF_INET6) if with_ipv6 else (socket.AF_INET,)
    states, default = psutil.net_if_stats(), _default_interfaces()
    ranked = []
    for interface, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in families and interface in states and states[interface].isup:
                address = ipaddress.ip_address(entry.address)
                if not (address.is_loopback or address.is_link_local):
                    ranked.append((address.version, interface not in default, entry.address))
    return [address for *_, address in sorted(ranked, key=lambda one: one[:2])]


def _default_interfaces() -> set[str]:
    with contextlib.suppress(OSError):
        routes = map(str.split, _ROUTES.read_text().splitlines())
        return {route[0] for route in routes if route[1:2] == ["00000000"]}
    return set()
