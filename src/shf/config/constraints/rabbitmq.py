"""The rules between the keys of the `rabbitmq` block."""

from collections.abc import Iterator
from itertools import islice
from urllib.parse import parse_qs, unquote, urlsplit

from shf.config.constraints.base import ConstraintViolation, check_tls_scheme
from shf.config.schema.rabbitmq import RabbitMQConfig

# Other AMQP clients accept these URL parameters. Ignoring one would trust more CAs than the user intended.
_AMQP_TLS_PARAMETERS = frozenset({"cafile", "capath", "cadata", "certfile", "keyfile", "no_verify_ssl"})


def check_rabbitmq(config: RabbitMQConfig) -> Iterator[ConstraintViolation]:
    scheme_violations = (
        violation for url in config.urls for violation in check_tls_scheme(config.tls, url, "amqps://")
    )
    yield from islice(scheme_violations, 1)
    urls = [urlsplit(url) for url in config.urls]
    vhosts = {unquote(url.path[1:]) or "/" for url in urls}
    if len(vhosts) > 1:
        yield ConstraintViolation(
            ("url",),
            f"names different vhosts ({', '.join(sorted(vhosts))}): end each URL with the same one, "
            "or a failover would switch to other queues",
        )
    if parameters := sorted({name for url in urls for name in parse_qs(url.query)} & _AMQP_TLS_PARAMETERS):
        yield ConstraintViolation(
            ("url",), f"cannot set TLS options ({', '.join(parameters)}): use rabbitmq.tls"
        )
