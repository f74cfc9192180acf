"""The daemon: runs the subscriptions, the admin server and the background tasks until it is stopped."""

import asyncio
import os
import signal
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from pathlib import Path

import structlog

from shf.brokers.errors import BrokerError, ConsumerConflictError, NonRetryableBrokerError
from shf.config import ForwarderConfig
from shf.core.concurrency import gather_or_cancel, wait_for_event
from shf.core.logging import flush_logs
from shf.daemon.manager import SubscriptionManager
from shf.daemon.reload import Reloader
from shf.daemon.supervisor import Supervisor
from shf.daemon.watchdog import notify_systemd, run_watchdog
lazy from shf.admin.server import run_admin_server

SUMMARY_INTERVAL = 30.0
EXIT_CHECK_INTERVAL = 0.2
STOP_SIGNALS = signal.SIGTERM, signal.SIGINT

log = structlog.get_logger()


class Daemon:
    def __init__(
        self, config: ForwarderConfig, config_path: Path | None, *, drain: bool = False, watch: bool = False
    ) -> None:
        """A reload reads `config_path` again. With `drain`, the daemon exits when no backlog is left.

        With `watch`, it reloads when a config file changes.
        """
        self._should_watch = watch
        self._should_drain = drain
        self._stopping = asyncio.Event()
        self._manager = SubscriptionManager(config)
        self._reloader = Reloader(self._manager, config_path, self._stopping)
        self.exit_code = 0

    async def run(self, *, reload_on_sighup: bool = True) -> None:
        """Run until `stop`. Raises ConfigError or ListenError if the daemon cannot start."""
        async with self._manager:
            self._install_signal_handlers(reload_on_sighup)
            for warning in self._manager.config.warnings:
                log.warning(warning)
            async with self._run_admin_server(), asyncio.TaskGroup() as task_group:
                background_tasks = [
                    task_group.create_task(
                        self._reloader.run(watch_config=self._should_watch), name="reloader"
                    ),
                    task_group.create_task(self._run_summary_loop(), name="summaries"),
                    task_group.create_task(self._monitor_exit_conditions(), name="exit conditions"),
                    task_group.create_task(run_watchdog(), name="watchdog"),
                ]
                # Sent before the brokers connect, or systemd would kill a daemon that waits for one.
                notify_systemd("READY=1")
                await self._manager.run(self._stopping)
                for task in background_tasks:
                    task.cancel()
        # Closing the event loop would restore SIGHUP's default action, which terminates the process.
        asyncio.get_running_loop().remove_signal_handler(signal.SIGHUP)
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        log.info("stopped")

    def stop(self, cause: str, exit_code: int = 0) -> None:
        """Begin a graceful shutdown. Only the first call has an effect."""
        if not self._stopping.is_set():
            (log.error if exit_code else log.info)("stopping", cause=cause)
            notify_systemd("STOPPING=1")
            self.exit_code = exit_code
            self._stopping.set()

    def _run_admin_server(self) -> AbstractAsyncContextManager[None]:
        if (admin_config := self._manager.config.admin) is None:
            return nullcontext()
        return run_admin_server(admin_config.listen, self._manager)

    def _install_signal_handlers(self, reload_on_sighup: bool) -> None:
        loop = asyncio.get_running_loop()
        for stop_signal in STOP_SIGNALS:
            loop.add_signal_handler(stop_signal, self._handle_stop_signal, stop_signal)
        on_sighup = self._reloader.request_reload if reload_on_sighup else lambda: self.stop("SIGHUP")
        loop.add_signal_handler(signal.SIGHUP, on_sighup)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGHUP])

    def _handle_stop_signal(self, received_signal: signal.Signals) -> None:
        self.stop(received_signal.name)
        for stop_signal in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(stop_signal, _exit_immediately)

    async def _run_summary_loop(self) -> None:
        while not await wait_for_event(SUMMARY_INTERVAL, self._stopping):
            for supervisor in self._manager.supervisors.values():
                supervisor.log_summary()

    async def _monitor_exit_conditions(self) -> None:
        """Stop after a fatal start-up error, or when `--drain` has finished.

        Non-retryable broker errors are fatal only before a subscription's first connection.
        """
        while not await wait_for_event(EXIT_CHECK_INTERVAL, self._stopping):
            supervisors = list(self._manager.supervisors.values())
            startup_errors = {
                supervisor: supervisor.worker.connection.error
                for supervisor in supervisors
                if not supervisor.has_started
            }
            if not self._should_drain and (self._reloader.has_reloaded or not startup_errors):
                return
            viable_supervisors = [
                supervisor
                for supervisor in supervisors
                if not isinstance(startup_errors.get(supervisor), NonRetryableBrokerError)
            ]
            if any(isinstance(error, ConsumerConflictError) for error in startup_errors.values()):
                self.stop("a subscription would compete with another consumer for its messages", 2)
            elif not viable_supervisors:
                self.stop("the broker rejected every subscription", 1)
            elif self._should_drain:
                has_rejected = len(viable_supervisors) < len(supervisors)
                await self._stop_if_drained(viable_supervisors, has_rejected_subscriptions=has_rejected)

    async def _stop_if_drained(
        self, supervisors: list[Supervisor], *, has_rejected_subscriptions: bool
    ) -> None:
        workers = [supervisor.worker for supervisor in supervisors]
        if any(
            worker.in_flight_count or worker.is_stopping or not worker.connection.is_connected
            for worker in workers
        ):
            return
        with suppress(BrokerError):
            backlogs = await gather_or_cancel(worker.consumer.get_backlog() for worker in workers)
            undrained = [
                supervisor
                for supervisor, backlog in zip(supervisors, backlogs, strict=True)
                if backlog.total_count
            ]
            if not all(supervisor.is_paused or supervisor.worker.is_standby for supervisor in undrained):
                return
            if undrained:
                names = ", ".join(supervisor.subscription.name for supervisor in undrained)
                are_all_paused = all(supervisor.is_paused for supervisor in undrained)
                state = "paused" if are_all_paused else "paused or on standby"
                self.stop(f"drained, except subscriptions that are {state}: {names}", 1)
            elif has_rejected_subscriptions:
                self.stop("drained, except subscriptions that the broker rejected", 1)
            else:
                self.stop("drained")


def _exit_immediately() -> None:
    log.warning("second signal: exiting immediately", effect="messages in flight will be redelivered")
    flush_logs()
    os._exit(1)
