"""The TLS context for endpoints, proxies and token servers."""

import ssl

from shf.config import TlsConfig

# Python's own list omits the CBC-SHA1 and RSA key exchange suites, which curl or Go still negotiate.
_TLS12_CIPHERS = (
    "ECDHE+AESGCM:ECDHE+CHACHA20:ECDHE+AES:DHE+AES:DHE+CHACHA20:RSA+AES:!aNULL:!PSK:!DSS:@SECLEVEL=2"
)


def create_ssl_context(config: TlsConfig | None, *, is_http2: bool = False) -> ssl.SSLContext:
    """Return a context that trusts the system's CAs and those in `ca-file`. Raise OSError."""
    context = (config or TlsConfig()).create_ssl_context()
    if config is not None and config.ca_file is not None:
        context.load_default_certs()
    context.set_ciphers(_TLS12_CIPHERS)
    context.set_alpn_protocols(["h2", "http/1.1"] if is_http2 else ["http/1.1"])
    return context
