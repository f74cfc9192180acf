"""Selects the proxy for a URL from the environment, by the rules of Go's HTTP client."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

from shf.config import ConfigError, get_url_secrets
from shf.core.network import is_loopback
from shf.core.url import Url, parse_url

IpAddress = IPv4Address | IPv6Address


class ProxySelector:
    def __init__(self, environment: Mapping[str, str]) -> None:
        def get_variable(name: str) -> str:
            return (environment.get(name.upper()) or environment.get(name, "")).strip()

        self._proxies_by_scheme = {
            scheme: url if "://" in url else f"http://{url}"
            for scheme in ("http", "https")
            if (url := get_variable(f"{scheme}_proxy"))
        }
        self._no_proxy_entries = get_variable("no_proxy").lower().replace(",", " ").split()

    def select_proxy(self, url: Url) -> Url | None:
        """Return the proxy for `url`, or None to connect directly. Raises ConfigError if it is invalid."""
        if (proxy := self._proxies_by_scheme.get(url.scheme)) is None:
            return None
        if is_loopback(url.host):
            return None
        address = _parse_ip_address(url.host)
        if any(_matches_no_proxy(entry, url.host, address, url.port) for entry in self._no_proxy_entries):
            return None
        try:
            return parse_url(proxy)
        except ValueError:
            raise ConfigError(
                [f"${url.scheme.upper()}_PROXY must be a URL such as http://proxy:3128"]
            ) from None

    def get_secrets(self) -> Iterator[str]:
        for proxy in self._proxies_by_scheme.values():
            with suppress(ValueError):
                yield from get_url_secrets(proxy)


def _parse_ip_address(host: str) -> IpAddress | None:
    try:
        return ip_address(host)
    except ValueError:
        return None


def _matches_no_proxy(entry: str, host: str, address: IpAddress | None, port: int | None) -> bool:
    """Return whether the NO_PROXY `entry` matches `host` and `port`. An invalid entry matches nothing."""
    if entry == "*":
        return True
    with suppress(ValueError):
        network = ip_network(entry, strict=False)
        return address is not None and address in network
    try:
        parts = urlsplit(f"//{entry}")
        if not parts.hostname or parts.path or parts.port not in (None, port):
            return False
    except ValueError:
        return False
    if address is not None:
        return address == _parse_ip_address(parts.hostname)
    domain = parts.hostname.removeprefix("*")
    return host.endswith(domain) if domain.startswith(".") else f".{host}".endswith(f".{domain}")
