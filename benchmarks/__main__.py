"""The command line: `python -m benchmarks SCENARIO...`."""

import argparse
import subprocess
import tempfile
from pathlib import Path

from benchmarks import (  # noqa: F401 (importing them registers their scenarios)
    cross_broker,
    features,
    history,
    interfaces,
    latency,
    metrics,
    scaling,
    sizes,
)
from benchmarks.implementations import PROJECT_ROOT
from benchmarks.process import reserve_forwarder_core
from benchmarks.report import describe_machine, print_table
from benchmarks.runner import BenchmarkRunner
from benchmarks.scenarios import SCENARIOS
from tests.harness import BROKERS


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        epilog="scenarios:\n"
        + "\n".join(f"  {name:21}{scenario.__doc__}" for name, scenario in SCENARIOS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("scenarios", nargs="+", choices=SCENARIOS, metavar="SCENARIO")
    parser.add_argument("--broker", choices=BROKERS, default="nats")
    parser.add_argument("--quick", action="store_true", help="a short smoke run; its results are not valid")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    if arguments.broker == "nats" and (
        exit_code := subprocess.call([PROJECT_ROOT / "scripts/build-reference"])
    ):
        raise SystemExit(exit_code)
    print(describe_machine())
    core = reserve_forwarder_core()
    for name in arguments.scenarios:
        scenario = SCENARIOS[name]
        print(f"\n{name}: {scenario.__doc__}\n", flush=True)
        with tempfile.TemporaryDirectory(prefix="shf-bench-") as directory:
            runner = BenchmarkRunner(Path(directory), BROKERS[arguments.broker], core, quick=arguments.quick)
            with runner.endpoint:
                print_table(list(scenario(runner)))


if __name__ == "__main__":
    main()
