"""A scenario for the overhead of the admin server."""

import contextlib
import threading

import httpx

from benchmarks.comparison import summarize_rounds
from benchmarks.implementations import SHF
from benchmarks.scenarios import register_scenario
from tests.harness import get_free_port

SCRAPE_INTERVAL = 1.0


@register_scenario("metrics")
def run_metrics(runner):
    """The workload of `main` with `admin` off, on (the hot path's overhead), and scraped every second."""
    address = f"127.0.0.1:{get_free_port()}"

    def measure_round(backlog):
        yield runner.measure_throughput(SHF, backlog)
        yield runner.measure_throughput(SHF, backlog, admin={"listen": address})
        with _scrape_in_background(f"http://{address}/metrics"):
            yield runner.measure_throughput(SHF, backlog, admin={"listen": address})

    with runner.open_backlog() as backlog:
        backlog.add(runner.scale_backlog(250_000))
        rounds = [list(measure_round(backlog)) for _ in runner.get_rounds(9)]
    yield from summarize_rounds("admin", ("off", "on", "scraped"), rounds)


@contextlib.contextmanager
def _scrape_in_background(url):
    stop_requested, scrape_succeeded = threading.Event(), threading.Event()

    def run_scrape_loop():
        with httpx.Client(trust_env=False) as client:
            while not stop_requested.wait(SCRAPE_INTERVAL if scrape_succeeded.is_set() else 0.05):
                with contextlib.suppress(httpx.TransportError):  # shf is not listening between runs
                    if client.get(url).is_success:
                        scrape_succeeded.set()

    scraper = threading.Thread(target=run_scrape_loop)
    scraper.start()
    try:
        yield
    finally:
        stop_requested.set()
        scraper.join()
    if not scrape_succeeded.is_set():
        raise SystemExit(f"No scrape of {url} succeeded.")
