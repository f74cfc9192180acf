"""Checks, without a change, that the account lets all subscriptions together run and store their state."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import batched

from shf.brokers.errors import BrokerConnectionError, BrokerError, NonRetryableBrokerError
from shf.brokers.nats import probes
from shf.brokers.nats.api import JetStreamApi
from shf.brokers.nats.budget import MIN_FREE_BYTES, AccountBudget
from shf.brokers.nats.codec import NANOSECONDS_PER_SECOND, Json
from shf.brokers.nats.connection import PermissionDeniedError, SubscriptionLimitError, create_permission_error
from shf.brokers.nats.consumer_api import get_consumer_name, get_create_operation
from shf.brokers.nats.requirements import Requirement, list_requirements
from shf.brokers.nats.stream import Stream
from shf.brokers.nats.streams import StreamManager
from shf.config import SubscriptionConfig
from shf.core.concurrency import gather_or_cancel
from shf.core.units import format_size

MAX_CONCURRENT_SUBSCRIPTIONS = 32


@dataclass
class _Findings:
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @contextmanager
    def collect(self, topic: str, *, is_optional: bool = False) -> Iterator[None]:
        """Record a BrokerError of the block, unless the connection was lost."""
        try:
            yield
        except BrokerConnectionError:
            raise
        except BrokerError as error:
            (self.warnings if is_optional else self.problems).append(f"{topic}: {error}")


@dataclass(frozen=True)
class _StreamUse:
    """A permitted requirement, with what already exists of it."""

    requirement: Requirement
    findings: _Findings
    is_missing: bool
    info: Json | None
    """None if the stream is missing, or the account may not read its info."""
    needs_consumer: bool


class Preflight:
    """Checks all subscriptions in one pass, because they share the limits, and returns each result once."""

    def __init__(self, streams: StreamManager) -> None:
        self._streams = streams
        self._lock = asyncio.Lock()
        self._findings: dict[str, _Findings] = {}

    async def check(
        self, api: JetStreamApi, subscription: SubscriptionConfig, subscriptions: Sequence[SubscriptionConfig]
    ) -> list[str]:
        """Return the warnings for `subscription`, or raise NonRetryableBrokerError with its problems."""
        async with self._lock:
            if subscription.name not in self._findings:
                self._findings = await _Inspection(api, subscriptions, self._streams).run()
            findings = self._findings.pop(subscription.name)
        if findings.problems:
            raise NonRetryableBrokerError("; ".join(findings.problems))
        return findings.warnings


class _Inspection:
    def __init__(
        self, api: JetStreamApi, subscriptions: Sequence[SubscriptionConfig], streams: StreamManager
    ) -> None:
        self._api = api
        self._subscriptions = subscriptions
        self._streams = streams
        self._findings = {subscription.name: _Findings() for subscription in subscriptions}
        self._shared_findings = _Findings()
        self._publish_permissions: Json | None = None

    async def run(self) -> dict[str, _Findings]:
        try:
            await self._check_connection()
            budget = await self._load_budget()
            uses: list[_StreamUse] = []
            for batch in batched(self._subscriptions, MAX_CONCURRENT_SUBSCRIPTIONS, strict=False):
                for subscription_uses in await gather_or_cancel(map(self._inspect_subscription, batch)):
                    uses += subscription_uses
            # Optional streams take only what the others leave.
            for use in sorted(uses, key=lambda use: use.requirement.is_optional):
                with use.findings.collect(use.requirement.feature, is_optional=use.requirement.is_optional):
                    _check_limits(use, budget)
        except BrokerError as error:
            self._shared_findings.problems.append(str(error))
        for findings in self._findings.values():
            findings.problems += self._shared_findings.problems
            findings.warnings += self._shared_findings.warnings
        return self._findings

    async def _check_connection(self) -> None:
        connection, findings = self._api.connection, self._shared_findings
        if connection.client.server_version < (2, 10) and "cluster" in connection.client.server_info:
            findings.warnings.append(
                f"this cluster runs nats-server {connection.client.server_info['version']}, whose replicas "
                "can lose confirmed messages at a restart: upgrade it to 2.10 or later"
            )
        # Heartbeats; and for each subscription its presence, its pull requests and those for its replays.
        count = 1 + sum(2 + subscription.stores_dead_letters for subscription in self._subscriptions)
        try:
            await probes.check_subscription_capacity(connection, count)
        except SubscriptionLimitError as error:
            findings.problems.append(f"{error} to {count + 1}")  # One more receives the responses.
        with findings.collect("replicas share neither rate-limit nor Retry-After", is_optional=True):
            await probes.check_heartbeat_permissions(self._api)
        if any(subscription.reply_subject for subscription in self._subscriptions):
            self._publish_permissions = await probes.get_publish_permissions(connection)

    async def _load_budget(self) -> AccountBudget:
        with self._shared_findings.collect("the account's limits are not checked", is_optional=True):
            return await AccountBudget.load(self._api)
        return AccountBudget.create_unlimited()

    async def _inspect_subscription(self, subscription: SubscriptionConfig) -> list[_StreamUse]:
        api, findings, uses = self._api, self._findings[subscription.name], []
        with findings.collect("streams"):
            requirements = await list_requirements(api, subscription, self._streams)
            for requirement in requirements:
                with findings.collect(requirement.feature, is_optional=requirement.is_optional):
                    use = await self._find_existing(requirement, subscription)
                    await self._check_access(use, get_consumer_name(subscription))
                    if use.is_missing:
                        self._check_replica_count(requirement)
                    if requirement.reply_subject:
                        self._check_reply_permission(requirement.reply_subject, findings)
                    uses.append(use)
        return uses

    async def _find_existing(self, requirement: Requirement, subscription: SubscriptionConfig) -> _StreamUse:
        try:
            info = await self._api.get_stream_info(requirement.stream_name)
            is_missing = info is None
        except PermissionDeniedError:
            if "INFO" in requirement.operations:
                raise
            info, is_missing = None, False
        needs_consumer = bool(requirement.consumer_filters)
        if needs_consumer and not is_missing:
            consumer_name = get_consumer_name(subscription)
            needs_consumer = await self._api.get_consumer_info(requirement.stream_name, consumer_name) is None
        return _StreamUse(requirement, self._findings[subscription.name], is_missing, info, needs_consumer)

    async def _check_access(self, use: _StreamUse, consumer_name: str) -> None:
        api, requirement = self._api, use.requirement
        api_probes = [probes.create_api_probe(api, name) for name in _list_operations(use, consumer_name)]
        write_probes = list(map(probes.create_write_probe, requirement.write_subjects))
        ack_probe = probes.create_ack_probe(requirement.stream_name, consumer_name)
        ack_probes = [ack_probe] if requirement.consumer_filters else []
        await probes.check_permissions(api.connection, api_probes + write_probes + ack_probes)
        await self._check_routes(use, write_probes, "_SHF.>", has_target=not use.is_missing)
        await self._check_routes(use, ack_probes, "$JS.ACK.>", has_target=not use.needs_consumer)

    async def _check_routes(
        self, use: _StreamUse, route_probes: list[probes.Probe], pattern: str, *, has_target: bool
    ) -> None:
        """Check subjects that have no API prefix, and so need their own route to a remote JetStream."""
        if self._api.is_local or not route_probes:
            return
        warning = f"the import of {pattern} cannot be checked before the daemon has used it"
        if has_target:
            await gather_or_cancel(probes.check_route(self._api.connection, probe) for probe in route_probes)
        elif self._api.is_imported and warning not in use.findings.warnings:
            use.findings.warnings.append(warning)

    def _check_reply_permission(self, subject: str, findings: _Findings) -> None:
        # A probe would reach the subject's subscribers.
        if self._publish_permissions is None:
            findings.warnings.append(f"replies: the permission to publish to {subject} is not checked")
        elif not probes.is_permitted(self._publish_permissions, subject):
            raise create_permission_error("publish", subject)

    def _check_replica_count(self, requirement: Requirement) -> None:
        server_info = self._api.connection.client.server_info
        is_standalone = self._api.is_local and server_info.get("jetstream") and "cluster" not in server_info
        if is_standalone and requirement.replica_count > 1:
            raise NonRetryableBrokerError(
                f"{requirement.stream_name} would have {requirement.replica_count} replicas, "
                "and the server is not clustered"
            )


def _list_operations(use: _StreamUse, consumer_name: str) -> Iterator[str]:
    """Yield the API requests that the daemon would send, except for the stream's info."""
    requirement, stream_name = use.requirement, use.requirement.stream_name
    if use.is_missing:
        yield f"STREAM.CREATE.{stream_name}"
    elif use.info is not None:
        stream = Stream.from_info(use.info)
        lacks_subject = requirement.stream_subjects not in (None, stream.subjects)
        max_age = requirement.max_age and round(requirement.max_age * NANOSECONDS_PER_SECOND)
        has_other_age = max_age not in (None, stream.config["max_age"])
        if lacks_subject or has_other_age or stream.should_resize(requirement.max_bytes):
            yield f"STREAM.UPDATE.{stream_name}"
    yield from (f"STREAM.{name}.{stream_name}" for name in requirement.operations if name != "INFO")
    if requirement.consumer_filters:
        if use.needs_consumer:
            yield get_create_operation(stream_name, consumer_name, requirement.consumer_filters)
        yield f"CONSUMER.INFO.{stream_name}.{consumer_name}"
        yield f"CONSUMER.MSG.NEXT.{stream_name}.{consumer_name}"


def _check_limits(use: _StreamUse, budget: AccountBudget) -> None:
    requirement = use.requirement
    if use.is_missing and (default_bytes := budget.add_stream(requirement)):
        use.findings.warnings.append(
            f"{requirement.feature}: the account requires a size for each stream, "
            f"so {requirement.stream_name} will reject messages at {format_size(default_bytes)}"
        )
    stream = Stream.from_info(use.info) if use.info else None
    is_resized = stream is not None and stream.should_resize(requirement.max_bytes)
    if stream and is_resized:
        budget.add_resize(requirement, stream.config["max_bytes"])
    if use.needs_consumer:
        budget.add_consumer(requirement, use.info)
    if requirement.write_subjects or requirement.reply_subject:
        if stream is None or stream.config["storage"] == "file":
            budget.check_free_storage(requirement)
        if use.info and not is_resized:
            _check_accepts_writes(use.info)


def _check_accepts_writes(info: Json) -> None:
    config, state = info["config"], info["state"]
    if config.get("sealed") or config.get("mirror"):
        kind = "sealed" if config.get("sealed") else "a mirror"
        raise NonRetryableBrokerError(f"{config['name']} is {kind}, and accepts no messages")
    for key, needed in (("max_bytes", state["bytes"] + MIN_FREE_BYTES), ("max_msgs", state["messages"] + 1)):
        if config["discard"] == "new" and 0 < config[key] < needed:
            raise NonRetryableBrokerError(f"{config['name']} is full: its {key} is {config[key]}")
