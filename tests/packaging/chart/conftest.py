"""Renders the Helm chart. scripts/test-chart runs these tests; without $SHF_TEST_HELM they are skipped."""

import json
import os
import subprocess

import pytest

from tests.packaging.commands import PROJECT_ROOT
from tests.packaging.manifests import parse_manifests

_ALL_FEATURES = {
    "serviceMonitor": {"enabled": True},
    "prometheusRule": {"enabled": True},
    "keda": {"enabled": True, "backlog": {"prometheusUrl": "http://prometheus:9090"}},
}


class Helm:
    """Uses the example values with every feature enabled, overridden by `values` and then by `options`."""

    def __init__(self, executable, directory):
        self.chart_path = PROJECT_ROOT / "deploy/helm"
        self._executable = executable
        self._directory = directory

    def run(self, *arguments, expect=0):
        __tracebackhide__ = True
        result = subprocess.run([self._executable, *arguments], capture_output=True, text=True)
        assert result.returncode == expect, result.stdout + result.stderr
        return result

    def run_with_values(self, *arguments, expect=0, **values):
        __tracebackhide__ = True
        paths = [self._directory / "features.json", self._directory / "values.json"]
        for path, content in zip(paths, [_ALL_FEATURES, values], strict=True):
            path.write_text(json.dumps(content))
        options = [f"--values={path}" for path in [PROJECT_ROOT / "deploy/kubernetes-values.yaml", *paths]]
        return self.run(*arguments, self.chart_path, *options, expect=expect)

    def render(self, *options, **values):
        """Return the objects of the release `orders` in the namespace `shop`, by kind."""
        result = self.run_with_values("template", "--namespace=shop", *options, "orders", **values)
        return parse_manifests(result.stdout)


@pytest.fixture(autouse=True)
def helm(tmp_path):
    return Helm(os.environ.get("SHF_TEST_HELM") or pytest.skip("scripts/test-chart runs this"), tmp_path)
