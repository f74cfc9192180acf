"""Config sources, encodings, includes and size limits."""

import time
from pathlib import Path

import pytest

from shf.config import ConfigError, load_config, parse_config

NATS_URL = 'nats.url = "nats://localhost:1"'


def format_config(subject):
    return (
        f"forwarder {{ {NATS_URL}\n"
        f' subscriptions = [{{\n subject = {subject}\n endpoint = "http://h:1/"\n }}]\n}}\n'
    )


def get_only_error(loader, source):
    with pytest.raises(ConfigError) as exc_info:
        loader(source)
    [error] = exc_info.value.errors
    return error


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CONFIG", raising=False)


def write_file(name, text):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text.encode())
    return Path(name)


def test_source_precedence_is_path_then_variable_then_default_file(monkeypatch):
    write_file("config.conf", format_config("default"))
    assert load_config(None).subscriptions[0].subject == "default"
    monkeypatch.setenv("CONFIG", format_config("variable"))
    assert load_config(None).subscriptions[0].subject == "variable"
    assert load_config(write_file("given.conf", format_config("given"))).subscriptions[0].subject == "given"


def test_missing_or_unreadable_config_error_names_the_cause():
    assert "-conf FILE" in get_only_error(load_config, None)
    assert "Is a directory" in get_only_error(load_config, Path())


def test_path_in_config_variable_is_rejected(monkeypatch):
    monkeypatch.setenv("CONFIG", str(write_file("app.conf", format_config("a"))))
    assert "pass a path with -conf" in get_only_error(load_config, None)


@pytest.mark.parametrize(
    "transform",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace(" ", "\t"),
    ],
    ids=["bom", "crlf", "tabs"],
)
def test_bom_crlf_and_tabs_do_not_change_config(transform):
    text = "# Café\n" + format_config("crème.brûlée")
    assert (
        load_config(write_file("app.conf", transform(text)))
        == parse_config(transform(text))
        == parse_config(text)
    )


def test_non_utf8_file_is_rejected_with_line_number():
    Path("app.conf").write_bytes(format_config("crème").encode("latin-1"))
    assert (
        get_only_error(load_config, Path("app.conf")) == "app.conf, line 3: not UTF-8 text: save it as UTF-8"
    )


def test_non_utf8_variable_is_rejected_by_name(monkeypatch):
    monkeypatch.setenv("SUBJECT", "cr\udce8me")
    assert "SUBJECT is not UTF-8" in get_only_error(parse_config, format_config("${SUBJECT}"))


def test_include_glob_is_relative_to_including_file_and_sorted():
    for name in "ba":
        write_file(
            f"etc/{name}.sub", f'subscriptions += {{ subject = {name}, endpoint = ${{base}}"/{name}" }}'
        )
    main_path = write_file(
        "etc/main.conf", f'base = "http://h:1"\nforwarder {{ {NATS_URL}, include "*.sub" }}'
    )
    assert [subscription.endpoint for subscription in load_config(main_path).subscriptions] == [
        "http://h:1/a",
        "http://h:1/b",
    ]


def test_syntax_error_in_included_file_names_that_file():
    write_file("part.conf", "\na = *")
    assert get_only_error(parse_config, 'include "part.conf"').startswith("part.conf, line 2,")


def test_missing_include_is_warning_unless_required():
    [warning] = parse_config('include "local.conf"\n' + format_config("a")).warnings
    assert "cannot include local.conf" in warning
    assert "cannot include local.conf" in get_only_error(parse_config, 'include required("local.conf")')


def test_circular_include_is_rejected():
    write_file("b.conf", 'include "a.conf"')
    assert "circular include" in get_only_error(load_config, write_file("a.conf", 'include "b.conf"'))


def test_include_count_is_limited():
    for level in range(18):
        write_file(f"{level}.conf", f'include "{level + 1}.conf"\n' * 3)
    assert "over 2000 includes" in get_only_error(load_config, Path("0.conf"))


def test_size_and_depth_limits_apply_across_includes():
    write_file("half.conf", "#" * (2 * 1024 * 1024 + 1))
    assert "over 4 MiB" in get_only_error(parse_config, 'include "half.conf"\n' * 2)
    write_file("deep.conf", "a {" * 15 + "}" * 15)
    assert "more than 20 deep" in get_only_error(parse_config, "a {" * 15 + 'include "deep.conf"' + "}" * 15)


def format_substitution_chain(template, length):
    """Return `length` keys whose value is `template`, with each @ substituting the next key."""
    return (
        "\n".join(f"k{index} = {template.replace('@', f'${{k{index + 1}}}')}" for index in range(length))
        + f"\nk{length} = x"
    )


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("a = 1\n" * 700_000, "over 4 MiB"),
        ("a = " + "[" * 21 + "]" * 21, "more than 20 deep"),
        ("a {" * 100_000, "more than 20 deep"),
        ("a" + ".a" * 100_000 + " = 1", "more than 20 deep"),
        (format_substitution_chain("[@]", 25), "more than 20 deep"),
        (format_substitution_chain("@@@@", 30), "expand to over 16 MiB"),
        (format_substitution_chain("[@, @, @, @, @, @]", 15), "expand to over 16 MiB"),
        (format_substitution_chain("@", 500), "chain of substitutions is too long"),
    ],
    ids=[
        "size",
        "lists",
        "blocks",
        "path",
        "nested substitutions",
        "string expansion",
        "list expansion",
        "chain",
    ],
)
def test_config_beyond_limits_is_rejected_quickly(text, hint):
    start_time = time.process_time()
    assert hint in get_only_error(parse_config, text)
    assert time.process_time() - start_time < 3


def test_max_depth_is_allowed_and_ignores_brackets_in_strings_and_comments():
    nested_text = "a = " + "{ a = " * 20 + '"[[[{{{" # [[[\n' + "}" * 20
    assert parse_config(f"{nested_text}\n{format_config('a')}").subscriptions


def test_thousand_subscriptions_with_substitutions_load_within_five_seconds(monkeypatch):
    monkeypatch.setenv("BASE", "http://h:1")
    items = "\n".join(f'{{ subject = s{index}, endpoint = ${{BASE}}"/{index}" }}' for index in range(1000))
    start_time = time.process_time()
    assert len(parse_config(f"forwarder {{ {NATS_URL}, subscriptions = [{items}] }}").subscriptions) == 1000
    assert time.process_time() - start_time < 5
