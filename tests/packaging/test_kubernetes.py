"""shf runs with the config in the Kubernetes manifests, and passes their probes."""

import httpx

from tests.harness import get_free_port, wait_until
from tests.packaging.commands import PROJECT_ROOT
from tests.packaging.manifests import parse_manifests, write_config_files

MANIFESTS = parse_manifests((PROJECT_ROOT / "deploy/kubernetes.yaml").read_text())
DEPLOYMENT, SERVICE = MANIFESTS["Deployment"]["spec"], MANIFESTS["Service"]["spec"]


def test_manifest_config_runs_and_passes_probes(nats, shf, endpoint):
    (container,) = DEPLOYMENT["template"]["spec"]["containers"]
    (port,) = container["ports"]
    address, token = f"127.0.0.1:{get_free_port()}", "0123456789abcdef"
    replacements = {
        f"0.0.0.0:{port['containerPort']}": address,
        "nats://nats:4222": nats.build_config()["nats"]["url"],
        "http://orders:8080/hook": endpoint.url,
    }
    write_config_files(MANIFESTS["ConfigMap"], shf.directory, replacements)

    shf.start(env={"ADMIN_TOKEN": token}).wait_for_log("forwarding")

    probes = [container[f"{kind}Probe"]["httpGet"] for kind in ("startup", "liveness", "readiness")]
    with httpx.Client(base_url=f"http://{address}", trust_env=False) as client:
        wait_until(lambda: all(client.get(probe["path"]).status_code == 200 for probe in probes))
        assert client.get("/api/status").status_code == 401
        assert client.get("/api/status", auth=("", token)).status_code == 200
    assert {probe["port"] for probe in probes} == {port["name"], SERVICE["ports"][0]["targetPort"]}


def test_selectors_match_pods_and_first_release():
    # `kubectl apply` cannot change the selector of an existing Deployment.
    assert (
        DEPLOYMENT["selector"]["matchLabels"]
        == SERVICE["selector"]
        == MANIFESTS["PodDisruptionBudget"]["spec"]["selector"]["matchLabels"]
        == DEPLOYMENT["template"]["metadata"]["labels"]
        == {"app.kubernetes.io/name": "shf"}
    )
