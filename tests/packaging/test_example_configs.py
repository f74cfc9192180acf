"""Every config in config/, the README and the docs passes `shf check`."""

import re
import textwrap

import pytest
import trustme

from tests.packaging.commands import PROJECT_ROOT

_HOCON_BLOCK_PATTERN = re.compile(r"^ *```hocon\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
_REQUIRED_VARIABLE_PATTERN = re.compile(r"\$\{([A-Z][A-Z0-9_]*)\}")


def find_examples():
    for path in sorted(PROJECT_ROOT.glob("config/*.conf")):
        yield pytest.param(path.read_text(), id=f"config/{path.name}")
    for path in [PROJECT_ROOT / "README.md", *sorted(PROJECT_ROOT.glob("docs/**/*.md"))]:
        for number, block in enumerate(_HOCON_BLOCK_PATTERN.findall(path.read_text()), 1):
            yield pytest.param(
                complete_config(textwrap.dedent(block)), id=f"{path.relative_to(PROJECT_ROOT)}#{number}"
            )


def complete_config(block):
    """Return `block` as a complete config: a fragment is wrapped in `forwarder`, with a subscription."""
    if block.startswith("forwarder"):
        return block
    subscription = '{ subject = a, endpoint = "http://127.0.0.1:8080/" }'
    return f"forwarder {{\n{block}subscriptions = [{subscription}]\n}}"


def get_example_value(variable):
    if variable in ("NATS_URL", "STAN_URL"):
        return "nats://127.0.0.1:4222"
    return "http://127.0.0.1:8080/" if variable.endswith(("_URL", "_ENDPOINT")) else "example"


@pytest.mark.parametrize("text", list(find_examples()))
def test_example_config_passes_check(text, shf):
    shf.configure(text)
    key_and_certificate = trustme.CA().issue_cert("shf.test").private_key_and_cert_chain_pem
    for name in re.findall(r"-file = (\w+\.(?:pem|key))", text):
        key_and_certificate.write_to_path(shf.directory / name)

    shf.run("check", env={name: get_example_value(name) for name in _REQUIRED_VARIABLE_PATTERN.findall(text)})
