"""Secret files are applied when they change, and with --watch the config is too."""

from tests.harness import JetStream, NatsServer, SystemUnderTest


def deliver_message(system, body):
    system.endpoint.wait_for_delivery(system.publish([body]))
    return system.endpoint.get_requests(body)[-1]


def append_to_config(shf, text):
    with (shf.directory / "config.conf").open("a") as config_file:
        config_file.write(f"\n{text}\n")


def test_swapped_secret_symlink_applies_to_the_running_config(nats_system, shf, tmp_path):
    def mount_secret(version):
        (tmp_path / version).mkdir()
        (tmp_path / version / "token").write_text(f"{version}-secret\r\n")
        (tmp_path / "next").symlink_to(version)
        (tmp_path / "next").rename(tmp_path / "data")

    mount_secret("first")
    nats_system.configure()
    append_to_config(shf, "forwarder.defaults.headers { X-Token = ${TOKEN} }")
    daemon = shf.start(env={"TOKEN_FILE": str(tmp_path / "data/token")})
    assert deliver_message(nats_system, b"1").headers["x-token"] == "first-secret"

    append_to_config(shf, "an unfinished edit {")
    mount_secret("second")
    daemon.wait_for_log("forwarding", count=2)

    assert deliver_message(nats_system, b"2").headers["x-token"] == "second-secret"
    assert "-secret" not in daemon.output


def test_watch_reloads_for_a_new_include_and_survives_an_invalid_one(nats_system, shf):
    nats_system.configure()
    append_to_config(shf, 'include "extra-*.conf"')
    daemon = shf.start("--watch")
    daemon.wait_for_log("forwarding")
    include_path = shf.directory / "extra-1.conf"

    include_path.write_text("forwarder.defaults.method = OPTIONS")
    daemon.wait_for_log("reload failed")
    include_path.write_text("forwarder.defaults.method = PUT")
    daemon.wait_for_log("forwarding", count=2)

    assert deliver_message(nats_system, b"order").method == "PUT"


def test_watch_reloads_once_a_newly_added_include_is_corrected(nats_system, shf):
    nats_system.configure()
    daemon = shf.start("--watch")
    daemon.wait_for_log("forwarding")
    (shf.directory / "extra.conf").write_text("an unfinished edit {")

    append_to_config(shf, 'include "extra.conf"')
    daemon.wait_for_log("reload failed")
    (shf.directory / "extra.conf").write_text("forwarder.defaults.method = PUT")

    daemon.wait_for_log("reloaded")


def test_rotated_broker_password_is_used_for_the_next_connection(endpoint, shf, tmp_path, enter_context):
    def build_authorization(password):
        users = f"{{user: admin, password: admin}}, {{user: app, password: {password}}}"
        return f"authorization {{ users: [{users}] }}"

    server = NatsServer(tmp_path / "nats", build_authorization("first"))
    broker = enter_context(JetStream(server, login={"user": "admin", "pass": "admin"}))
    system, password_path = SystemUnderTest(broker, endpoint, shf), tmp_path / "password"
    password_path.write_text("first")
    system.configure()
    append_to_config(shf, "forwarder.nats { user = app, password = ${PASSWORD} }")
    daemon = shf.start(env={"PASSWORD_FILE": str(password_path)})
    daemon.wait_for_log("forwarding")

    password_path.write_text("second")
    daemon.wait_for_log("reloaded")
    server.reload(build_authorization("second"))

    assert deliver_message(system, b"order").status == 200
    assert daemon.get_logs("restart needed") == []
