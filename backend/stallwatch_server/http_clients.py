"""What httpx needs in order to connect as the agent does."""

from __future__ import annotations

import re

import httpx

from stallwatch._core.connecting import SettingError, Way, way_to

# A proxy passes plain HTTP on, and then these answers are most likely its own.
_OF_A_PROXY = (407, 502, 504)


def http_way_to(url: str) -> Way:
    """Give its proxy to a client with ``trust_env=False``: httpx fails on ranges in no_proxy."""
    way = way_to(url, "socksio")
    if way.proxy is None:
        return way
    if way.proxy.startswith("socks4"):
        return Way(None, way.proxy_name, "is SOCKS 4, where 5 is needed")
    # httpx always lets the proxy resolve names, and older versions know only this spelling.
    return Way(way.proxy.replace("socks5h://", "socks5://", 1), way.proxy_name)


def explain_failure(error: Exception, way: Way) -> str:
    """Without the library's own message, which may quote a secret URL."""
    if isinstance(error, SettingError):
        return str(error)
    if isinstance(error, httpx.ProxyError):
        status = re.match(r"\d{3}\b", str(error))
        return way.explain_proxy_status(int(status[0]) if status else None)
    if isinstance(error, httpx.TimeoutException):
        error = TimeoutError()
    is_hangup = isinstance(error, httpx.RemoteProtocolError)
    return way.explain(error) or ("it hung up" if is_hangup else type(error).__name__)


def explain_proxys_answer(reply: httpx.Response, way: Way) -> str | None:
    if way.proxy is None or reply.url.scheme != "http" or reply.is_success:
        return None
    is_its_own = re.search("squid|tinyproxy", reply.headers.get("Server", ""))
    if is_its_own or reply.status_code in _OF_A_PROXY:
        return way.explain_proxy_status(reply.status_code)
    return None
