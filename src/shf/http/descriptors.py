"""Keeps the HTTP connection count below the open-file limit, and formats the error for reaching it."""

import errno
import resource
import sys

from shf.config import ForwarderConfig

RESERVED_DESCRIPTOR_COUNT = 128
"""For broker connections, the admin server, DNS lookups and files."""
MAX_DISPLAYED_REDUCTIONS = 10
_FILE_LIMIT_HINT = (
    "raise the hard limit (ulimit -Hn, LimitNOFILE= or docker run --ulimit nofile) or lower concurrency"
)


def get_file_limit() -> int:
    soft_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if soft_limit == resource.RLIM_INFINITY else soft_limit


def get_max_connection_count() -> int:
    file_limit = get_file_limit()
    return max(file_limit - RESERVED_DESCRIPTOR_COUNT, file_limit // 2)


def limit_concurrency(config: ForwarderConfig) -> ForwarderConfig:
    """Return `config` with `concurrency` capped by the open-file limit; warn if their sum exceeds it."""
    max_count = get_max_connection_count()
    total_concurrency = sum(subscription.concurrency for subscription in config.subscriptions)
    if total_concurrency <= max_count:
        return config
    subscriptions = []
    reductions = []
    for subscription in config.subscriptions:
        # Not a proportional share, as most subscriptions are usually idle. PoolGroup caps the sum.
        concurrency = max(max_count - (total_concurrency - subscription.concurrency), max_count // 2, 1)
        if concurrency < subscription.concurrency:
            reductions.append(f"; {subscription.name} runs with concurrency = {concurrency}")
            subscription = subscription.model_copy(update={"concurrency": concurrency})
        subscriptions.append(subscription)
    warning = (
        f"concurrency adds up to {total_concurrency}, but the open-file limit of {get_file_limit()} allows "
        f"{max_count} requests in flight{''.join(reductions[:MAX_DISPLAYED_REDUCTIONS])}: {_FILE_LIMIT_HINT}"
    )
    warnings = (*config.warnings, warning)
    return config.model_copy(update={"subscriptions": tuple(subscriptions), "warnings": warnings})


def format_exhaustion(error_number: int) -> str:
    if error_number == errno.ENFILE:
        return "the system-wide open-file limit is reached: raise fs.file-max or lower concurrency"
    return f"the open-file limit of {get_file_limit()} is reached: {_FILE_LIMIT_HINT}"
