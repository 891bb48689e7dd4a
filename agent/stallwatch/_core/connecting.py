"""The way to an address, and what blocked it. The agent, the commands and alerts all go by this.

No message quotes a proxy's URL, or a library's words about it: either may hold a password.
"""

from __future__ import annotations

import contextlib
import errno
import importlib.util
import ipaddress
import os
import socket
import ssl
import urllib.request
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import urlsplit

from stallwatch._core.addresses import PREFIX, is_loopback

_PROXY_SCHEMES = ("http", "https", "socks5", "socks5h", "socks4", "socks4a")
_BYPASS = "if the address needs no proxy, add it to no_proxy"
_NOT_TLS = ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNKNOWN_PROTOCOL")
_TIMED_OUT = "timed out"
_PROXY_ANSWERS = {
    403: "does not allow this address",
    **dict.fromkeys((401, 407), "wants another user name or password"),
}


class SettingError(OSError):
    pass


@dataclass(frozen=True)
class Way:
    proxy: str | None = None  # the URL to connect through; None for a direct connection
    proxy_name: str = ""  # for messages; also of one that cannot be used
    unusable_because: str | None = None

    def explain(self, error: BaseException) -> str | None:
        """Why no connection came about. None where the system gave no reason."""
        causes = list(_causes(error))
        for cause in causes:
            if isinstance(cause, ssl.SSLCertVerificationError):
                hint = f", and {self.proxy_name} may have replaced it" if self.proxy else ""
                why = cause.verify_message.rstrip(".")
                return f"its certificate is not trusted: {why}{hint}; see {PREFIX}CA_FILE"
            if isinstance(cause, ssl.SSLError) and cause.reason in _NOT_TLS:
                return "it does not speak TLS; try http:// in place of https://"
            if isinstance(cause, OSError) and cause.errno in (errno.EMFILE, errno.ENFILE):
                return "this process may open no more files; raise `ulimit -n`"
        reason = next(filter(None, map(_system_reason, reversed(causes))), None)
        if self.proxy is not None:
            if reason is None or reason == _TIMED_OUT:
                return f"nothing came back through {self.proxy_name}; {_BYPASS}"
            return f"cannot reach {self.proxy_name}: {reason}; {_BYPASS}"
        if self.unusable_because is not None and reason is not None:
            return f"{reason}, without {self.proxy_name}, which {self.unusable_because}"
        return reason

    def explain_proxy_status(self, status: int | None) -> str:
        what = _PROXY_ANSWERS.get(status or 0, "could not or would not connect to it")
        code = f" (HTTP {status})" if status else ""
        return f"{self.proxy_name} {what}{code}; {_BYPASS}"


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        inner = getattr(error, "exceptions", ())  # one for each address that was tried
        error = inner[0] if inner else error.__cause__ or error.__context__


def _system_reason(error: BaseException) -> str | None:
    if isinstance(error, socket.gaierror):
        return "the host's name is not known"
    if isinstance(error, TimeoutError):
        return _TIMED_OUT
    if isinstance(error, OSError) and not isinstance(error, ssl.SSLError) and error.errno:
        return os.strerror(error.errno).lower()
    return None


def way_to(url: str, socks_module: str, is_websocket: bool = False) -> Way:
    """``socks_module`` is what the caller's library needs for SOCKS."""
    parts, proxies = urlsplit(url), urllib.request.getproxies_environment()
    host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    own = [parts.scheme.replace("http", "ws")] if is_websocket else []
    kind = next((k for k in (*own, parts.scheme, "all", "socks") if k in proxies), None)
    if kind is None or is_loopback(host) or _is_exempt(host, port, proxies.get("no", "")):
        return Way()
    variable = f"{kind}_proxy" if f"{kind}_proxy" in os.environ else f"{kind}_proxy".upper()
    proxy = proxies[kind].strip()
    if kind == "socks":
        proxy = proxy.removeprefix("http://")
    if "://" not in proxy:
        proxy = f"{'socks5h' if kind == 'socks' else 'http'}://{proxy}"
    name = f"the proxy {_place_of(proxy, variable)} in {variable}"
    if proxy.startswith("socks") and importlib.util.find_spec(socks_module) is None:
        return Way(None, name, f"is SOCKS and needs `pip install {socks_module.replace('_', '-')}`")
    return Way(proxy, name)


def _place_of(proxy: str, variable: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urlsplit(proxy)
        is_bare = parts.path in ("", "/") and not (parts.query or parts.fragment)
        has_half_a_login = parts.username is not None and parts.password is None
        is_sound = is_bare and not has_half_a_login and parts.port != 0 and proxy.isprintable()
        if parts.scheme in _PROXY_SCHEMES and parts.hostname and is_sound:
            return parts.netloc.rpartition("@")[2]
    raise SettingError(
        f"{variable} is not like http://user:password@host:port; in a password, write / # ? as "
        "%2F %23 %3F"
    )


def _is_exempt(host: str, port: int, no_proxy: str) -> bool:
    """As in curl, a range matches an address, and never a name that leads into it."""
    for entry in no_proxy.lower().replace(",", " ").split():
        name = entry.removesuffix(f":{port}").lstrip("*.")
        if entry == "*" or host == name or host.endswith(f".{name}"):
            return True
        for text in (entry, name):
            with contextlib.suppress(ValueError):
                network = ipaddress.ip_network(text.replace("[", "").replace("]", ""), strict=False)
                if ipaddress.ip_address(host) in network:
                    return True
    return False
