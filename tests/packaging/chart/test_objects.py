"""The chart renders consistent objects, and rejects values that would not work."""

import re
import subprocess

import pytest
import yaml

from tests.packaging.commands import PROJECT_ROOT


def get_pod(manifests):
    return manifests["Deployment"]["spec"]["template"]


def test_chart_passes_lint(helm):
    helm.run("lint", "--strict", helm.chart_path)
    helm.run_with_values("lint", "--strict")


@pytest.mark.parametrize("page", ["deployment.md", "scaling.md"])
def test_documented_values_render(helm, page):
    (block,) = re.findall(r"```yaml\n(.*?)```", (PROJECT_ROOT / "docs" / page).read_text(), re.DOTALL)

    assert helm.render(**yaml.safe_load(block)) != helm.render()


def test_kubernetes_manifests_are_current():
    rendered_text = subprocess.check_output([PROJECT_ROOT / "scripts/render-manifests"], text=True)

    committed_text = (PROJECT_ROOT / "deploy/kubernetes.yaml").read_text()
    assert committed_text == rendered_text, "run: scripts/render-manifests > deploy/kubernetes.yaml"


def test_default_image_tag_is_project_version(helm, shf):
    (container,) = get_pod(helm.render())["spec"]["containers"]

    assert container["image"].rpartition(":")[2] == shf.run("--version").stdout.split()[-1]


def test_packaged_chart_renders_same_objects(helm, tmp_path):
    expected_manifests = helm.render()
    helm.run("package", helm.chart_path, "--destination", tmp_path)

    (helm.chart_path,) = tmp_path.glob("*.tgz")

    assert helm.render() == expected_manifests


def test_objects_select_only_their_own_release(helm):
    manifests = helm.render(podLabels={"app.kubernetes.io/name": "other", "team": "007"})

    labels = {"app.kubernetes.io/name": "orders-shf"}
    assert {manifest["metadata"]["name"] for manifest in manifests.values()} == {"orders-shf"}
    assert get_pod(manifests)["metadata"]["labels"] == labels | {"team": "007"}
    assert manifests["Service"]["spec"]["selector"] == manifests["Service"]["metadata"]["labels"] == labels
    for kind in ("Deployment", "PodDisruptionBudget", "ServiceMonitor"):
        assert manifests[kind]["spec"]["selector"] == {"matchLabels": labels}
    assert manifests["ScaledObject"]["spec"]["scaleTargetRef"] == {"name": "orders-shf"}
    monitor, (service_port,) = manifests["ServiceMonitor"]["spec"], manifests["Service"]["spec"]["ports"]
    assert (labels[monitor["jobLabel"]], monitor["endpoints"][0]["port"]) == (
        "orders-shf",
        service_port["name"],
    )


def test_keda_and_service_monitor_replace_replica_count_and_scrape_annotations(helm):
    manifests = helm.render()

    assert "replicas" not in manifests["Deployment"]["spec"]
    assert list(get_pod(manifests)["metadata"]["annotations"]) == ["checksum/config"]


def test_config_change_restarts_pods(helm):
    assert get_pod(helm.render(config="a = 1")) != get_pod(helm.render(config="a = 2"))


def test_secrets_become_variables_and_files(helm):
    pod = get_pod(helm.render(envSecrets=["007"], mountedSecrets=["nats.example.com", "true"]))["spec"]

    (container,) = pod["containers"]
    assert container["envFrom"] == [{"secretRef": {"name": "007"}}]
    mount_paths = {mount["name"]: mount["mountPath"] for mount in container["volumeMounts"]}
    assert {mount_paths[volume["name"]]: volume.get("secret") for volume in pod["volumes"]} == {
        "/etc/shf": None,
        "/run/secrets/nats.example.com": {"secretName": "nats.example.com"},
        "/run/secrets/true": {"secretName": "true"},
    }


def test_pod_settings_are_copied(helm):
    settings = {
        "affinity": {"nodeAffinity": {}},
        "imagePullSecrets": [{"name": "registry"}],
        "nodeSelector": {"pool": "1.10"},
        "priorityClassName": "high",
        "serviceAccountName": "no",
        "terminationGracePeriodSeconds": 90,
        "tolerations": [{"operator": "Exists"}],
        "topologySpreadConstraints": [{"maxSkew": 1}],
    }
    env = [{"name": "VERSION", "value": "1.10"}]

    pod = get_pod(helm.render(env=env, image={"tag": "1.10", "pullPolicy": "Always"}, **settings))["spec"]

    assert {key: pod[key] for key in settings} == settings
    (container,) = pod["containers"]
    assert (container["env"], container["imagePullPolicy"]) == (env, "Always")
    assert container["image"].endswith(":1.10")


def test_custom_triggers_replace_backlog_trigger_and_allow_zero_replicas(helm):
    triggers = [{"type": "rabbitmq", "metadata": {"queueName": "orders", "value": "100"}}]

    spec = helm.render(keda={"minReplicaCount": 0, "triggers": triggers})["ScaledObject"]["spec"]

    assert (spec["minReplicaCount"], spec["triggers"]) == (0, triggers)


@pytest.mark.parametrize(
    ("values", "expected_message"),
    [
        ({"config": ""}, "config is required"),
        ({"config": {"forwarder": {}}}, "'/config': got object, want string"),
        ({"image": {"repository": ""}}, "image.repository is required"),
        ({"image": {"tag": 1.10}}, "'/image/tag': got number, want string"),
        ({"replicas": 3}, "'replicas' not allowed"),
        ({"serviceMonitor": {"enabled": False}}, "set serviceMonitor.enabled=true"),
        ({"keda": {"backlog": {"prometheusUrl": ""}}}, "keda.backlog.prometheusUrl is required"),
        ({"keda": {"minReplicaCount": 0}}, "only a running replica exports the backlog"),
        ({"keda": {"minReplicaCount": 11}}, "must not exceed keda.maxReplicaCount"),
    ],
)
def test_invalid_values_are_rejected_with_cause(helm, values, expected_message):
    assert expected_message in helm.run_with_values("template", expect=1, **values).stderr
