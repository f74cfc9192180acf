"""Classification of host names and IP addresses."""

from ipaddress import ip_address


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address without brackets. Does no DNS lookup."""
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
