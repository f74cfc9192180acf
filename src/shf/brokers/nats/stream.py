"""A stream's config."""

from dataclasses import dataclass

from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.codec import Json
from shf.brokers.nats.connection import PermissionDeniedError
from shf.brokers.nats.subject_transform import SubjectTransform

# A stored description. Every release compares it to recognize the source streams that shf created.
MANAGED_STREAM_MARKER = "Created by shf, which trims what every consumer has acked."


@dataclass(frozen=True)
class Stream:
    name: str
    config: Json
    """Empty, like `created`, if the account may not read the stream's info."""
    created: str = ""
    size_bytes: int = 0

    @classmethod
    def from_info(cls, info: Json) -> Stream:
        return cls(info["config"]["name"], info["config"], info["created"], info["state"]["bytes"])

    @property
    def is_managed(self) -> bool:
        return self.config.get("description") == MANAGED_STREAM_MARKER

    @property
    def is_work_queue(self) -> bool:
        return self.config.get("retention") == "workqueue"

    @property
    def can_evict(self) -> bool:
        """Whether a limit can remove a message that is not acked."""
        discards_old = self.config.get("discard") == "old"
        # Before 2.11, max_bytes can remove the oldest message despite `discard: new`.
        size_keys = ["max_msgs", "max_bytes"] if discards_old else [] if self.deletes_acked else ["max_bytes"]
        return self.can_evict_interior or any(self.config.get(key, 0) > 0 for key in ("max_age", *size_keys))

    @property
    def can_evict_interior(self) -> bool:
        """Whether a limit can remove any message but the first. Schedules leave the same gaps, harmlessly."""
        has_limit = any(self.config.get(key, 0) > 0 for key in ("max_msgs_per_subject", "allow_msg_ttl"))
        return has_limit and not self.config.get("allow_msg_schedules")

    @property
    def deletes_acked(self) -> bool:
        return self.config.get("retention") in ("interest", "workqueue")

    @property
    def replica_count(self) -> int:
        return int(self.config.get("num_replicas", 1))

    @property
    def subjects(self) -> list[str]:
        """The subjects that it listens on, before any transform."""
        return self.config.get("subjects") or []

    @property
    def upstreams(self) -> list[Json]:
        """The configs of its mirror or its sources."""
        return [self.config["mirror"]] if "mirror" in self.config else self.config.get("sources") or []

    @property
    def transform(self) -> SubjectTransform | None:
        config = self.config.get("subject_transform")
        return SubjectTransform.from_config(config) if config else None

    @property
    def is_derived(self) -> bool:
        """Whether it can store other subjects than `subjects`."""
        return bool(self.upstreams or self.transform)

    def should_resize(self, max_bytes: int | None) -> bool:
        """Return whether `max_bytes` is a new and safe limit. Below `size_bytes`, the server would evict."""
        return (
            max_bytes is not None and max_bytes != self.config["max_bytes"] and max_bytes >= self.size_bytes
        )


async def get_stream(api: JetStreamApi, name: str) -> Stream | None:
    """Return None if the stream does not exist. If its info is denied, assume that it exists."""
    try:
        info = await api.get_stream_info(name)
    except PermissionDeniedError:
        return Stream(name, {})
    return None if info is None else Stream.from_info(info)
