"""Injects every kind of fault, in a seeded order, while messages are being delivered.

The seed determines the order and duration of the faults and each message's behavior, but not the timing.
"""

import contextlib
import random
import time

from tests.chaos.audit import CONCURRENCY, DEAD_LETTER_STATUS, MAX_ATTEMPTS, DeliveryAudit
from tests.harness import ENDLESS, HANG, RESET, Proxy, Response, wait_until

# Seconds to wait for retries that RabbitMQ moves between queues late: see `wait_for_late_retries`.
LATE_RETRY_TIMEOUT = 200
# Covers a leader election, a lease and the maximum probe interval, on a busy machine.
RECOVERY_TIMEOUT = 120

# A message's body starts with its behavior, which selects the response between faults. Values are weights.
MESSAGE_BEHAVIORS = {b"good": 0.94, b"flaky": 0.03, b"invalid": 0.015, b"always-failing": 0.015}
ENDPOINT_FAULTS = {
    "hang": HANG,
    "reset": RESET,
    "status 500": 500,
    "status 503": 503,
    "Retry-After": Response(429, headers={"Retry-After": "1"}),
    "redirect": Response(302, headers={"Location": "/login"}),
    "endless response": Response(500, ENDLESS),
}


def respond_by_behavior(request):
    behavior = request.body.partition(b" ")[0]
    if behavior == b"flaky":
        return 500 if request.occurrence == 1 else 200
    return {b"invalid": DEAD_LETTER_STATUS, b"always-failing": 500}.get(behavior, 200)


@contextlib.contextmanager
def open_fault_injector(system, seed):
    with contextlib.ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(port)) for port in system.broker.ports]
        yield FaultInjector(system, proxies, random.Random(seed))


def run_faults(system, message_count, seed, round_count=1):
    with open_fault_injector(system, seed) as injector:
        return injector.run(message_count, round_count)


class FaultInjector:
    def __init__(self, system, proxies, rng):
        self.system = system
        self.broker = system.broker
        self.endpoint = system.endpoint
        self.proxies = proxies
        self.rng = rng
        self.daemon = None
        self.probes = []
        self.crash_periods = []
        self.endpoint_restart_count = 0
        self._last_fault_ended_at = 0

    def run(self, message_count, round_count):
        bodies = self.generate_bodies(message_count)
        faults = self.list_faults() * round_count
        self.rng.shuffle(faults)

        self.daemon = self.start_daemon(message_count // len(faults))
        faults.append(self.crash_shf)  # last, so that some messages remain pending
        for index, fault in enumerate(faults):
            self.inject_fault(fault, bodies[index :: len(faults)])
        return self.audit_messages(bodies)

    def generate_bodies(self, count, start_index=0):
        behaviors = self.rng.choices(list(MESSAGE_BEHAVIORS), list(MESSAGE_BEHAVIORS.values()), k=count)
        return [b"%s %d" % (behavior, index) for index, behavior in enumerate(behaviors, start_index)]

    def start_daemon(self, messages_per_fault, **forwarder):
        self.endpoint.respond = respond_by_behavior
        self.system.forwarder = self.broker.build_config([proxy.port for proxy in self.proxies]) | forwarder
        return self.system.start(
            # Slow enough that each fault's messages are still being delivered when it is injected.
            rate_limit=f"{max(100, 2 * messages_per_fault)}/1s",
            concurrency=CONCURRENCY,
            lease="3s",
            timeout="500ms",
            retry={"max_attempts": MAX_ATTEMPTS, "max": "500ms"},
            dead_letter={"on_status": [DEAD_LETTER_STATUS]},
        )

    def inject_fault(self, fault, bodies):
        self.publish_and_wait_for_progress(bodies)
        fault()
        self._last_fault_ended_at = time.monotonic()

    def publish_and_wait_for_progress(self, bodies):
        """Publish `bodies` and wait until 10% have a response, which shows recovery from the last fault."""
        next_index = len(self.endpoint.requests)
        pending_bodies = set(self.system.publish(bodies))

        def has_progressed():
            nonlocal next_index
            new_requests = self.endpoint.requests[next_index:]
            next_index += len(new_requests)
            pending_bodies.difference_update(request.body for request in new_requests if request.status)
            assert self.daemon.is_running, "shf exited unexpectedly"
            return len(pending_bodies) <= len(bodies) * 0.9

        wait_until(has_progressed, "deliveries to resume", timeout=RECOVERY_TIMEOUT)

    def audit_messages(self, bodies):
        """Drain the pending messages and then the dead letters to a healthy endpoint, and audit `bodies`."""
        delivered = self.endpoint.delivered
        self.endpoint.release(200)
        self.system.forwarder = self.broker.build_config()
        self.system.configure(lease="3s", retry={"max_attempts": MAX_ATTEMPTS})
        pending = self.drain_messages()
        self.system.run_dead_command("replay", "--all", timeout=RECOVERY_TIMEOUT)
        dead = self.drain_messages()
        pending += self.wait_for_late_retries(set(bodies).difference(delivered, pending, dead))
        probes = set(self.probes)
        requests = [request for request in self.endpoint.requests if request.body not in probes]
        delivered, pending = (
            [body for body in group if body not in probes] for group in (delivered, pending)
        )
        return DeliveryAudit.from_results(
            bodies,
            delivered=delivered,
            dead=dead,
            pending=pending,
            requests=requests,
            crash_periods=self.crash_periods,
            endpoint_restart_count=self.endpoint_restart_count,
        )

    def wait_for_late_retries(self, missing):
        """Return the `missing` bodies that are delivered within LATE_RETRY_TIMEOUT.

        A retry that was between queues when RabbitMQ stopped is not counted, and arrives minutes later.
        """
        if not missing:
            return []
        print(
            f"{len(missing)} not drained, {self.system.unfinished_count} unfinished in the broker: waiting",
            flush=True,
        )
        self.system.start()
        with contextlib.suppress(AssertionError):
            self.endpoint.wait_for_delivery(missing, timeout=LATE_RETRY_TIMEOUT)
        return list(missing.intersection(self.endpoint.delivered))

    def drain_messages(self):
        start_index = len(self.endpoint.requests)
        self.system.shf.run("--drain", timeout=RECOVERY_TIMEOUT * 2)
        return [request.body for request in self.endpoint.requests[start_index:]]

    def list_faults(self):
        faults = [
            self.kill_shf,
            self.stop_shf,
            self.restart_broker,
            self.reset_broker_connections,
            self.restart_endpoint,
        ]
        faults += [
            lambda response=response: self.fail_endpoint(response) for response in ENDPOINT_FAULTS.values()
        ]
        return [*faults, self.kill_leader if self.broker.replicated else self.kill_broker]

    def sleep_random_interval(self):
        time.sleep(self.rng.uniform(0.1, 0.7))

    def crash_shf(self):
        self.daemon.kill()
        self.crash_periods.append((self._last_fault_ended_at, time.monotonic()))

    def kill_shf(self):
        self.crash_shf()
        self.restart_shf()

    def stop_shf(self):
        self.daemon.stop()
        self.restart_shf()

    def restart_shf(self):
        self.daemon = self.system.shf.start()
        # In a soak the other replica keeps delivering, so the next fault could precede this one's connect.
        self.daemon.wait_for_log("forwarding", timeout=RECOVERY_TIMEOUT)

    def restart_broker(self):
        self.broker.restart()

    def kill_broker(self):
        self.broker.kill()
        self.sleep_random_interval()
        self.broker.start()

    def kill_leader(self):
        self.broker.kill_leader(self.system.subject)
        self.measure_failover()
        # The other two nodes must continue without it.
        self.system.wait_until_finished(RECOVERY_TIMEOUT)
        self.broker.start()

    def measure_failover(self):
        """Print when the broker has its leaders and stores a new message, and when shf delivers that."""

        def try_publish():
            # A new body each time, because a publish that failed may have been stored.
            self.probes.append(b"good probe %d" % len(self.probes))
            try:
                return self.system.publish(self.probes[-1:])
            except Exception:  # Each broker's client has its own errors.
                return None

        killed_at = time.monotonic()
        self.broker.wait_for_consumer_leader(self.system.subject)
        bodies = wait_until(try_publish, "the broker's failover", timeout=RECOVERY_TIMEOUT)
        stored_at = time.monotonic()
        self.endpoint.wait_for_delivery(bodies, timeout=RECOVERY_TIMEOUT)
        delay = max(0, self.endpoint.get_requests(bodies[0])[0].received_at - stored_at)
        print(
            f"failover: stored after {stored_at - killed_at:.1f}s, delivered {delay:.1f}s later", flush=True
        )

    def reset_broker_connections(self):
        for proxy in self.proxies:
            proxy.stop()
        self.sleep_random_interval()
        for proxy in self.proxies:
            proxy.start()

    def restart_endpoint(self):
        self.endpoint_restart_count += 1
        self.endpoint.stop()
        self.sleep_random_interval()
        self.endpoint.start()

    def fail_endpoint(self, response):
        self.endpoint.respond = response
        self.sleep_random_interval()
        self.endpoint.respond = respond_by_behavior
