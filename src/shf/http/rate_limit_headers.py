"""Reads the rate-limit headers that some APIs send in place of Retry-After."""

import re
from collections.abc import Mapping

# In order of preference: a duration does not depend on the clocks.
_RESET_HEADERS = "ratelimit-reset", "x-ratelimit-reset-after", "x-ratelimit-reset", "x-rate-limit-reset"
_NUMBER_PATTERN = re.compile(r"[0-9]{1,16}(\.[0-9]{1,9})?")
# The drafts of the RateLimit header use `"name";r=0;t=30` and `limit=10, remaining=0, reset=30`.
_EXHAUSTED_POLICY_PATTERN = re.compile(r";\s*r=0\b")
_RESET_PARAMETER_PATTERN = re.compile(r"(?:;\s*t|\breset)=([0-9]{1,9})\b")
_MIN_UNIX_SECONDS = 10**9
_MIN_UNIX_MILLISECONDS = 10**12


def get_reset_delay(headers: Mapping[str, str], unix_now: float) -> float | None:
    """Return the seconds until the limit resets, or None. `headers` is by lower-case name."""
    policies = headers.get("ratelimit", "").split(",")
    policies = list(filter(_EXHAUSTED_POLICY_PATTERN.search, policies)) or policies
    if delays := _RESET_PARAMETER_PATTERN.findall(",".join(policies)):
        return max(map(float, delays))
    for name in _RESET_HEADERS:
        if _NUMBER_PATTERN.fullmatch(text := headers.get(name, "")):
            value = float(text)
            seconds = value / 1000 if value >= _MIN_UNIX_MILLISECONDS else value
            return max(0.0, seconds - unix_now) if seconds >= _MIN_UNIX_SECONDS else seconds
    return None
