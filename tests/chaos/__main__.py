"""python -m tests.chaos: the long runs that the docs quote. Exits with 1 if an invariant is violated."""

import argparse
import dataclasses
import gc
import random
import sys
import tempfile
from pathlib import Path

from tests.chaos.fault_injector import run_faults
from tests.chaos.outage import run_outage
from tests.chaos.soak import run_soak
from tests.harness import BROKERS, TOPOLOGIES, Endpoint, Shf, SystemUnderTest


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--broker", choices=BROKERS, default="nats")
    parser.add_argument("--messages", type=int, help="default: 100000, or 2000 with --outage")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: random")
    parser.add_argument("--rounds", type=int, default=2, help="injections of each fault (default: 2)")
    parser.add_argument("--topology", choices=TOPOLOGIES, default="single", help="default: single")
    parser.add_argument(
        "--outage",
        type=float,
        nargs="?",
        const=60,
        metavar="SECONDS",
        help="instead of injecting faults, fail all requests for SECONDS (default: 60)",
    )
    parser.add_argument(
        "--soak",
        type=float,
        metavar="MINUTES",
        help="repeat the faults for MINUTES, and monitor one process for leaks",
    )
    arguments = parser.parse_args()
    if arguments.topology not in BROKERS[arguments.broker].topologies:
        parser.error(f"{arguments.broker} has no topology {arguments.topology}")
    return arguments


def main():
    arguments = parse_arguments()
    gc.disable()  # A collection over a million recorded requests would stall the endpoint and the proxy.
    with (
        tempfile.TemporaryDirectory(prefix="shf-faults-") as directory,
        BROKERS[arguments.broker].create(Path(directory, "broker"), arguments.topology) as broker,
        Endpoint() as endpoint,
        Shf(Path(directory, "shf")) as shf,
    ):
        system = SystemUnderTest(broker, endpoint, shf)
        try:
            if arguments.outage:
                result = run_outage(system, arguments.messages or 2000, arguments.outage)
            else:
                print(f"{'seed':<28}{arguments.seed:>9}", flush=True)
                if arguments.soak:
                    result = run_soak(system, arguments.soak * 60, arguments.seed)
                else:
                    result = run_faults(
                        system, arguments.messages or 100_000, arguments.seed, arguments.rounds
                    )
        except AssertionError:
            print(shf.format_report(), file=sys.stderr)
            raise
        # Print before leaving `with`, which raises if shf logged a traceback.
        for name, value in dataclasses.asdict(result).items():
            print(f"{name.removesuffix('_count').replace('_', ' '):<28}{value:>9}")
        for invariant in result.get_violations():
            print(f"VIOLATED: {invariant}")
    return 1 if result.get_violations() else 0


if __name__ == "__main__":
    sys.exit(main())
