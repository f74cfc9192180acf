"""The forwarder implementations under comparison. Their keyword arguments are shf's config keys."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from tests.harness.runner import PROGRAM, format_hocon

PROJECT_ROOT = Path(__file__).parent.parent
SUBSCRIPTION_NAME = "bench"


class Implementation(NamedTuple):
    name: str
    build_command: Callable  # (backlog, url, directory, **options) -> command line


def configure_shf(backlog, url, directory, admin=None, **options):
    """Write shf's config to `directory`, and return the daemon's command line."""
    subscription = {
        "name": SUBSCRIPTION_NAME,
        "subject": backlog.subject,
        "endpoint": url,
        "rate_limit": "none",
    }
    write_shf_config(
        directory, backlog.build_config() | {"admin": admin, "subscriptions": [subscription | options]}
    )
    return build_shf_command(directory)


def write_shf_config(directory, forwarder):
    (directory / "shf.conf").write_text(f"forwarder {format_hocon(forwarder)}\n")


def build_shf_command(directory, *arguments):
    """Return an shf command line that uses the config in `directory`."""
    return [PROGRAM, *arguments, "-conf", directory / "shf.conf"]


def build_reference_command(backlog, url, directory, concurrency=64, fetch_size=256, tls=None, http2=True):
    # nats-server disconnects a client that falls 64 MB behind, so large messages need smaller fetches.
    batch_size = min(fetch_size, 16_000_000 // max(1, backlog.max_payload_size))
    return [
        *(["env", f"SSL_CERT_FILE={tls['ca_file']}", f"GODEBUG=http2client={http2:d}"] if tls else []),
        PROJECT_ROOT / ".tools/reference-forwarder",
        f"-nats={backlog.build_config()['nats']['url']}",
        f"-subject={backlog.subject}",
        f"-endpoint={url}",
        f"-concurrency={concurrency}",
        f"-batch={batch_size}",
    ]


def build_module_command(name):
    return ["env", f"PYTHONPATH={PROJECT_ROOT}", sys.executable, "-m", f"benchmarks.{name}"]


def build_aio_pika_command(backlog, url, directory, concurrency=64):
    broker_url = backlog.build_config()["rabbitmq"]["url"]
    return [*build_module_command("aio_pika_baseline"), broker_url, backlog.subject, url, concurrency]


SHF = Implementation("shf", configure_shf)
REFERENCE = Implementation("reference", build_reference_command)
# The implementation that shf is compared with, by broker name.
BASELINES = {"nats": REFERENCE, "rabbitmq": Implementation("aio-pika", build_aio_pika_command)}
