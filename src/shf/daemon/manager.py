"""Runs a supervisor for each subscription, and applies a new config to them."""

import asyncio
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from shf.config import ConfigModel, ForwarderConfig, ReplyRoutes, SubscriptionConfig
from shf.core.concurrency import AsyncResource
from shf.daemon.factory import WorkerFactory
from shf.daemon.supervisor import Supervisor
from shf.delivery.replies import get_reply_destination


@dataclass(frozen=True)
class ConfigDiff:
    """Subscription names, by what a reload did to them."""

    added: list[str]
    changed: list[str]
    removed: list[str]


class SubscriptionManager(AsyncResource):
    """Entering it creates the brokers and the workers, or raises ConfigError. `run` starts them."""

    def __init__(self, config: ForwarderConfig) -> None:
        self.config = config
        self.supervisors: dict[str, Supervisor] = {}
        """By subscription name. A removed subscription stays until its requests have finished."""
        self.has_reload_failed = False
        self._factory = WorkerFactory()
        self.brokers = self._factory.brokers
        self._dependency_fingerprints: dict[str, object] = {}
        self._supervisor_tasks = asyncio.TaskGroup()
        self._cleanup_needed = asyncio.Event()

    async def __aenter__(self) -> Self:
        try:
            with self._factory.reconfigure(self.config):
                for subscription in self.config.subscriptions:
                    self.supervisors[subscription.name] = self._create_supervisor(subscription)
            self._dependency_fingerprints = _get_dependency_fingerprints(self.config)
        except BaseException:
            await self.aclose()
            raise
        return self

    async def aclose(self) -> None:
        await self._factory.aclose()

    async def run(self, stopping: asyncio.Event) -> None:
        """Run the subscriptions until `stopping` is set and their workers have exited."""
        async with asyncio.TaskGroup() as task_group:
            heartbeat_task = task_group.create_task(self._factory.run_coordinators(), name="coordinators")
            cleanup_task = task_group.create_task(self._run_cleanup_loop(), name="cleanup")
            await self._run_supervisors(stopping)
            await self._factory.announce_shutdown()
            heartbeat_task.cancel()
            cleanup_task.cancel()

    def apply_config(self, config: ForwarderConfig) -> ConfigDiff:
        """Apply `config` atomically: every step that can fail precedes the first change to a worker."""
        self._cleanup_needed.set()  # Both a successful and a failed reload can retire resources.
        fingerprints = _get_dependency_fingerprints(config)
        previous_by_name = {
            subscription.name: (subscription, self._dependency_fingerprints[subscription.name])
            for subscription in self.config.subscriptions
        }
        added_or_changed = {
            subscription.name: subscription
            for subscription in config.subscriptions
            if previous_by_name.get(subscription.name) != (subscription, fingerprints[subscription.name])
        }
        new_supervisors, next_workers = {}, {}
        with self._factory.reconfigure(config):
            for name, subscription in added_or_changed.items():
                if name in self.supervisors:
                    next_workers[name] = self.supervisors[name].create_worker(subscription)
                else:
                    new_supervisors[name] = self._create_supervisor(subscription)
        self.config, self._dependency_fingerprints = config, fingerprints

        removed_names = [name for name in previous_by_name if name not in fingerprints]
        for name in removed_names:
            self.supervisors[name].stop()
        for name, next_worker in next_workers.items():
            self.supervisors[name].restart(added_or_changed[name], next_worker)
        self.supervisors |= new_supervisors
        for supervisor in new_supervisors.values():
            self._start_supervisor(supervisor)
        return ConfigDiff(
            added=[name for name in added_or_changed if name not in previous_by_name],
            changed=[name for name in added_or_changed if name in previous_by_name],
            removed=removed_names,
        )

    async def _run_supervisors(self, stopping: asyncio.Event) -> None:
        async with self._supervisor_tasks:
            for supervisor in self.supervisors.values():
                self._start_supervisor(supervisor)
            await stopping.wait()
            for supervisor in self.supervisors.values():
                supervisor.stop(self.config.shutdown_grace)

    async def _run_cleanup_loop(self) -> None:
        while True:
            await self._cleanup_needed.wait()
            self._cleanup_needed.clear()
            await self._factory.close_unused_resources(
                worker for supervisor in self.supervisors.values() for worker in supervisor.workers
            )

    def _create_supervisor(self, subscription: SubscriptionConfig) -> Supervisor:
        return Supervisor(
            subscription,
            self._factory.create_worker,
            has_metrics=self.config.admin is not None,
            on_worker_exit=self._cleanup_needed.set,
        )

    def _start_supervisor(self, supervisor: Supervisor) -> None:
        name = supervisor.subscription.name

        async def run_supervisor() -> None:
            await supervisor.run()
            del self.supervisors[name]

        self._supervisor_tasks.create_task(run_supervisor(), name=name)


def _get_dependency_fingerprints(config: ForwarderConfig) -> dict[str, object]:
    """Return, by subscription name, what can require a restart although the subscription compares equal.

    Examples are a renewed certificate, and a new subscription that consumes its `reply-subject`.
    """
    file_digests, reply_routes = _get_file_digests(config), ReplyRoutes(config.subscriptions)
    return {
        subscription.name: (
            file_digests[subscription.name],
            subscription.reply_subject and get_reply_destination(subscription, reply_routes),
            subscription.has_explicit_queue_group,  # Equality ignores whether a default is set explicitly.
        )
        for subscription in config.subscriptions
    }


def _get_file_digests(config: ForwarderConfig) -> dict[str, list[bytes]]:
    paths_by_name = {
        subscription.name: list(_find_paths(subscription)) for subscription in config.subscriptions
    }
    unique_paths = set().union(*paths_by_name.values())
    digests = {path: hashlib.sha256(path.read_bytes()).digest() for path in unique_paths}
    return {name: [digests[path] for path in paths] for name, paths in paths_by_name.items()}


def _find_paths(model: ConfigModel) -> Iterator[Path]:
    for _, value in model:
        if isinstance(value, Path):
            yield value
        elif isinstance(value, ConfigModel):
            yield from _find_paths(value)
