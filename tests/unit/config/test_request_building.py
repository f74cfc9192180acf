import pytest

from shf.config import ConfigError


@pytest.mark.parametrize(
    ("keys", "expected_text"),
    [
        (
            'endpoint = "http://localhost:1/customers/{id}"',
            "endpoint: has {id}, which is not a template: write {{ json.id }}",
        ),
        ('endpoint = "http://{{ json.host }}/"', "only in its path and query"),
        ('endpoint = "http://localhost:1{{ json.path }}"', "only in its path and query"),
        ('endpoint = "http://localhost:1/{{ subject | urlencode }}"', "remove urlencode"),
        ('endpoint = "http://localhost:1/{{ jsn.id }}"', "endpoint: uses the unknown variable jsn"),
        ('body { a { b = "{{ json. }}" } }', "body: a.b is not a valid template"),
        ('body = "{% if false %}{{ text | uper }}{% endif %}"', "filter uper is unknown"),
        ("body = \"{% include '/etc/passwd' %}\"", "cannot use"),
        ('body = "{% set a %}{{ text }}{% endset %}"', "cannot use"),
        ('filter = "{{ json.a }}"', "filter: is an expression"),
        ('filter = "json.a is defind"', "test defind is unknown"),
        ('healthy-when = "json.ok"', "healthy-when: uses the unknown variable json"),
        ('headers { A = "hunter2{{" }', "the value of A is not a valid template"),
        ('headers { Host = "{{ subject }}" }', "Host cannot be a template"),
        ('headers = ["x-*-id"]', "only at its end"),
        ("batch {}, headers { Content-Encoding = gzip }", "use compression instead"),
        ('batch {}, endpoint = "http://localhost:1/{{ key }}"', "each message its own URL"),
        ('batch {}, headers { A = "{{ key }}" }', "each message its own header"),
        ("batch { format = ndjson, wrap-key = rows }", "wraps an array"),
        ("method = GET, body = text", "GET sends none"),
        ("default-content-type = json", "a media type"),
        ("rate-limit-group = missing", "is not defined"),
    ],
)
def test_error_names_its_key_and_cause(get_errors, keys, expected_text):
    (error,) = get_errors(keys)

    assert expected_text in error
    assert "hunter2" not in error


def test_unquoted_scalars_of_a_body_block_are_json_values(build_subscription):
    body = build_subscription('body { a = 1.5, b = "1", c = true, d = null, e = 007, f = [x] }').body

    assert body.source == '{"a":1.5,"b":"1","c":true,"d":null,"e":"007","f":["x"]}'


@pytest.mark.parametrize(("keys", "expected_rate"), [("", "None"), ('rate-limit = "5/1s"', "5/1s")])
def test_group_replaces_only_the_default_rate_limit(build_subscription, keys, expected_rate):
    subscription = build_subscription(f"rate-limit-group = a, {keys}", 'rate-limit-groups { a = "9/1s" }')

    assert (str(subscription.rate_limit), str(subscription.group_rate)) == (expected_rate, "9/1s")


def test_variable_falls_back_to_its_file(build_subscription, monkeypatch, tmp_path):
    path = tmp_path / "name"
    monkeypatch.setenv("SHF_TEST_NAME_FILE", str(path))
    with pytest.raises(ConfigError, match=r"SHF_TEST_NAME_FILE names .* cannot be read"):
        build_subscription("name = ${?SHF_TEST_NAME}")

    path.write_text("\ufeffZoë\r\n")
    assert build_subscription("name = ${SHF_TEST_NAME}").name == "Zoë"

    monkeypatch.setenv("SHF_TEST_NAME", "variable")
    assert build_subscription("name = ${SHF_TEST_NAME}").name == "variable"


def test_empty_file_does_not_set_its_variable(build_subscription, monkeypatch, tmp_path):
    (tmp_path / "token").touch()
    monkeypatch.setenv("SHF_TEST_TOKEN_FILE", str(tmp_path / "token"))

    with pytest.raises(ConfigError, match="SHF_TEST_TOKEN"):
        build_subscription("headers { A = ${SHF_TEST_TOKEN} }")


@pytest.mark.parametrize("secret", ["k9{{Zr81}}#2", "a{%b", "{{{"])
@pytest.mark.parametrize(
    "keys", ['headers = ["A: Bearer "${SHF_TEST_TOKEN}]', "headers.A = Bearer ${SHF_TEST_TOKEN}"]
)
def test_variable_in_a_header_is_a_constant(build_subscription, monkeypatch, keys, secret):
    monkeypatch.setenv("SHF_TEST_TOKEN", secret)

    assert build_subscription(f"batch {{}}, {keys}").headers.static == (("A", f"Bearer {secret}"),)


@pytest.mark.parametrize(
    "keys",
    [
        "filter = \"headers.token == 'Hunter2Hunter2'\"",
        'body = "token=Hunter2Hunter2&text={{ text }}"',
        "endpoint = \"http://localhost:1/{{ json.hook | default('Hunter2Hunter2') }}\"",
        'endpoint = "http://localhost:1/?{% if text %}a=Hunter2Hunter2{% endif %}"',
        'endpoint = "http://localhost:1/?a=Hunter2Hunter2{{ text }}"',
        'headers { X-Api-Key = "Hunter2Hunter2{{ text }}" }',
    ],
)
def test_constant_of_a_template_is_a_secret(build_subscription, keys):
    subscription = build_subscription(keys)

    assert "Hunter2Hunter2" in subscription.get_secrets()
    assert "Hunter2" not in str(subscription.dump_effective())


@pytest.mark.parametrize("block", ["{}", "{ keep = 1d }"])
def test_history_is_an_error_on_rabbitmq(get_errors, block):
    (error,) = get_errors(f"broker = rabbitmq, history {block}", 'rabbitmq.url = "amqp://127.0.0.1:1"')

    assert "history: RabbitMQ cannot look up a record" in error
