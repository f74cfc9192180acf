"""A closed, stalled or full stderr stops no delivery, and a healthy one loses no line."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from shf.core.log_writer import MAX_BUFFER_BYTES
from tests.harness import HANG, generate_payloads, wait_until

pytestmark = pytest.mark.slow

DROPPED_METRIC = "shf_log_lines_dropped_total"
# Every line contains the subscription's name, so a few hundred debug lines overflow the buffer.
LONG_NAME = "n" * 8000
OVERFLOW_COUNT = 2 * MAX_BUFFER_BYTES // len(LONG_NAME)


@pytest.fixture
def system(nats_system):
    nats_system.forwarder["log"] = {"level": "debug"}
    nats_system.configure(name=LONG_NAME, concurrency=1)
    return nats_system


@pytest.fixture
def pipe(enter_context):
    read_descriptor, write_descriptor = os.pipe()
    return enter_context(os.fdopen(read_descriptor, "rb")), enter_context(os.fdopen(write_descriptor, "wb"))


def get_delivered_sequences(records):
    return [int(record["sequence"]) for record in records if record["event"] == "delivered"]


@pytest.mark.parametrize("fault", ["closed pipe", "stalled pipe", "full disk"])
def test_unwritable_stderr_blocks_neither_deliveries_nor_sigterm(
    system, create_admin, pipe, enter_context, fault
):
    admin, (reader, writer) = create_admin(system), pipe
    system.configure(name=LONG_NAME)
    if fault == "closed pipe":
        reader.close()
    elif fault == "full disk":
        writer = enter_context(open("/dev/full", "wb"))  # noqa: SIM115
    bodies = system.publish(generate_payloads(OVERFLOW_COUNT))

    daemon = system.shf.start(stderr=writer)

    system.endpoint.wait_for_delivery(bodies)
    assert admin.get_metric(DROPPED_METRIC) > 0
    assert os.get_blocking(writer.fileno())
    daemon.send_signal(signal.SIGTERM)
    assert daemon.wait(timeout=5) == 0


def test_reader_that_resumes_gets_the_dropped_count_at_the_gap(system, pipe):
    reader, writer = pipe
    system.publish(generate_payloads(OVERFLOW_COUNT))
    system.shf.start(stderr=writer)
    writer.close()
    system.endpoint.wait_for_requests(OVERFLOW_COUNT)
    system.wait_until_finished()

    records = [json.loads(reader.readline())]
    while records[-1]["event"] != "log lines dropped":
        records.append(json.loads(reader.readline()))

    sequences = get_delivered_sequences(records)
    assert sequences == list(range(1, len(sequences) + 1))
    assert len(sequences) + records[-1]["count"] == OVERFLOW_COUNT
    system.publish([b"later"])
    assert json.loads(reader.readline())["event"] == "delivered"


def test_file_that_is_writable_again_gets_the_dropped_count_on_a_new_line(system, create_admin):
    admin = create_admin(system)
    daemon = system.start(name=LONG_NAME)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (len(daemon.stderr) + 100, hard_limit))
    system.publish(generate_payloads(3))
    wait_until(lambda: admin.get_metric(DROPPED_METRIC) == 3)

    resource.prlimit(daemon.pid, resource.RLIMIT_FSIZE, (hard_limit, hard_limit))

    wait_until(lambda: "log lines dropped" in daemon.stderr)
    truncated_line, notice = daemon.stderr.splitlines()[-2:]
    assert (len(truncated_line), json.loads(notice)["count"]) == (100, 3)


@pytest.mark.parametrize("is_blocking", [True, False], ids=["blocking", "O_NONBLOCK"])
def test_debug_burst_to_a_slower_reader_is_complete_and_ordered_at_exit(system, pipe, is_blocking):
    reader, writer = pipe
    os.set_blocking(writer.fileno(), is_blocking)
    system.publish(generate_payloads(OVERFLOW_COUNT))
    daemon = system.shf.start("--drain", stderr=writer)
    writer.close()

    records = []
    for line in reader:
        records.append(json.loads(line))
        time.sleep(0.002)  # Limits the reader to 4 MB/s.

    assert daemon.wait() == 0
    assert get_delivered_sequences(records) == list(range(1, OVERFLOW_COUNT + 1))
    assert records[-1]["event"] == "stopped"


def test_second_signal_flushes_buffered_lines(system, pipe):
    reader, writer = pipe
    system.configure(name=LONG_NAME, concurrency=1, timeout="1m")
    system.endpoint.respond = lambda request: HANG if request.body == b"last" else 200
    system.publish([*generate_payloads(100), b"last"])
    daemon = system.shf.start(stderr=writer)
    writer.close()
    system.endpoint.wait_for_requests(101)

    def signal_until_exit():
        wait_until(lambda: daemon.send_signal(signal.SIGTERM) or not daemon.is_running)

    records = []
    with ThreadPoolExecutor() as executor:
        executor.submit(signal_until_exit)
        for line in reader:
            records.append(json.loads(line))
            time.sleep(0.002)  # Keeps lines buffered until after the second signal.

    assert daemon.wait() == 1
    assert len(get_delivered_sequences(records)) == 100
    assert records[-1]["event"] == "second signal: exiting immediately"


def test_asyncio_logger_and_warnings_do_not_block_on_a_stalled_pipe(pipe):
    # No input makes the daemon use these two, so a script replaces it.
    script = """
import logging, warnings
from shf.core.logging import configure_logging
configure_logging("info", "json")
for index in range(100):
    logging.getLogger("asyncio").error("x" * 8000)
    warnings.warn(f"{index} " * 4000)
"""
    reader, writer = pipe

    subprocess.run([sys.executable, "-c", script], stderr=writer, timeout=30, check=True)

    assert reader.readline() == b"x" * 8000 + b"\n"
