"""The `config` value reaches shf unchanged, with the chart's admin settings on top."""

import json

import pytest

from tests.harness import get_free_port
from tests.harness.runner import format_hocon
from tests.packaging.manifests import write_config_files


@pytest.mark.parametrize(
    "text",
    [
        "007",
        "{{ .Release.Name }} ${VARIABLE} # comment",
        "a\n---\nkind: Secret\n",
        "  indented\n\ttab \n\n\n",
        "\ufeffbyte order mark\r\nand CRLF\r\n",
        "<no value>\n",
        "ünïcödé 😀 \x7f \x85 \u2028 \\x3c\n",
    ],
)
def test_config_text_is_unchanged(helm, tmp_path, text):
    (tmp_path / "shf.conf").write_text(text)

    config_map = helm.render(f"--set-file=config={tmp_path}/shf.conf")["ConfigMap"]

    assert config_map["data"]["forwarder.conf"] == text


def test_config_that_is_not_utf8_is_rejected(helm, tmp_path):
    (tmp_path / "shf.conf").write_text("name = café", encoding="latin-1")

    result = helm.run_with_values("template", f"--set-file=config={tmp_path}/shf.conf", expect=1)

    assert "config is not UTF-8" in result.stderr


@pytest.mark.parametrize("format_config", [json.dumps, lambda root: format_hocon(root)[1:-1]])
def test_rendered_config_passes_check_and_listens_on_container_port(helm, shf, format_config):
    name, admin_port = 'yes: "007" # {{ x }} \\', get_free_port()
    forwarder = {
        "nats": {"url": f"nats://127.0.0.1:{get_free_port()}"},
        "admin": {"listen": f"127.0.0.1:{get_free_port()}"},
        "subscriptions": [{"name": name, "subject": "a", "endpoint": f"http://127.0.0.1:{get_free_port()}/"}],
    }
    manifests = helm.render(config=format_config({"forwarder": forwarder}), adminPort=admin_port)
    write_config_files(manifests["ConfigMap"], shf.directory)

    process = shf.run("check")

    effective_config = json.loads(process.stdout)
    assert process.stderr == ""
    assert effective_config["subscriptions"][0]["name"] == name
    assert effective_config["admin"]["listen"] == f"0.0.0.0:{admin_port}"
    (container,) = manifests["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["ports"] == [{"name": "admin", "containerPort": admin_port}]
