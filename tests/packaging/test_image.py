"""The built image has a working shf, with each documented way to configure it. Run scripts/test-image."""

import os

import pytest

from tests.harness.runner import format_hocon
from tests.packaging.images import build_image

ENGINE = os.environ.get("SHF_TEST_CONTAINER_ENGINE")

pytestmark = [
    pytest.mark.skipif(not ENGINE, reason="scripts/test-image runs this"),
    pytest.mark.timeout(900),
]


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    with build_image(ENGINE, tmp_path_factory.mktemp("image")) as built_image:
        yield built_image


@pytest.fixture
def subscription_variables(nats, endpoint):
    """The image's variables for a subject with one message."""
    subject = nats.create_subject()
    nats.publish(subject, b"by variables")
    return {
        "STAN_URL": nats.build_config()["nats"]["url"],
        "SUBSCRIPTION_SUBJECT": subject,
        "SUBSCRIPTION_ENDPOINT": endpoint.url,
    }


@pytest.fixture
def config_text(nats, endpoint):
    """A config for another subject with one message."""
    subject = nats.create_subject()
    nats.publish(subject, b"by config")
    config = nats.build_config() | {"subscriptions": [{"subject": subject, "endpoint": endpoint.url}]}
    return f"forwarder {format_hocon(config)}"


def test_image_runs_as_unprivileged_user(image):
    assert image.run("-c", "id -u; id -G", entrypoint="sh").split() == ["65532", "65532"]


def test_image_has_broker_extras_and_no_development_packages(image):
    image.run("-c", "import aiormq, hiredis, redis", entrypoint="python")
    assert "No module named" in image.run("-c", "import pytest", entrypoint="python", expect=1)


def test_image_without_config_names_missing_variable(image):
    assert "STAN_URL" in image.run(expect=2)


def test_image_forwards_with_environment_variables(image, subscription_variables, endpoint):
    image.run("--drain", env=subscription_variables)

    assert endpoint.delivered == [b"by variables"]


def test_config_text_overrides_environment_variables(image, config_text, subscription_variables, endpoint):
    image.run("--drain", env=subscription_variables | {"CONFIG": config_text})

    assert endpoint.delivered == [b"by config"]


def test_health_check_passes_only_after_recent_daemon_activity(image, config_text):
    form, health_check = image.config["Healthcheck"]["Test"]
    assert form == "CMD-SHELL"
    # One container runs every step, because each container has its own /dev/shm.
    steps = [
        "env -u CONFIG shf",  # exits with an invalid config
        "shf --drain",  # without an admin block
        'touch -d "40 seconds ago" "$SHF_ALIVE_FILE"',
    ]
    script = "\n".join(f"{step}; {health_check}; echo health=$?" for step in steps)

    output = image.run("-c", script, entrypoint="sh", env={"CONFIG": config_text})

    results = [line for line in output.splitlines() if line.startswith("health=")]
    assert results == ["health=1", "health=0", "health=1"], output
