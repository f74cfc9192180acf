"""HOCON text parses to the value that the specification defines, or to an error with a position."""

import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shf.config import ConfigError, parse_config
from shf.config.hocon.document import DocumentReader
from shf.config.hocon.substitution import Resolver, find_unresolved

ENVIRONMENT = {"REGION": "eu", "KEY": "hush-hush", "EMPTY": ""}


def resolve_hocon(text):
    return Resolver(DocumentReader().read_bytes(text.encode(), "app.conf"), ENVIRONMENT.get).resolve()


@pytest.mark.parametrize("ending", ["", "\n", " # comment", "// comment", ",\n"])
@pytest.mark.parametrize(
    ("literal", "expected"),
    [
        *((text, text) for text in ("15m.bars", "2d-report", "2h 15m", "true.north", "nullable", "TRUE")),
        *((text, text) for text in ("007", "1.10", "1e3", "orders.>", "crème", "jobs:new", "50/1m")),
        ("http://localhost:80/a//b ", "http://localhost:80/a//b"),
        ("null", None),
        ('"null"', "null"),
        (r'"na\u00efve \/ \"x\" \\u0041"', 'naïve / "x" \\u0041'),
        ('"a\tb # c"', "a\tb # c"),
        ('"""a\n"b" \\n"""', 'a\n"b" \\n'),
        ("${REGION}.7d", "eu.7d"),
        ("${REGION}.50", "eu.50"),
        ('"Bearer "${KEY}', "Bearer hush-hush"),
        ("${REGION}  ${REGION} x", "eu  eu x"),
        ("a${?MISSING}b", "ab"),
        ("${EMPTY}", ""),
        ("[a, ${?MISSING}, b,]", ["a", "b"]),
        ('[""]', [""]),
        ("[\n a # one\n # two\n b\n]", ["a", "b"]),
        ("[a] ${?MISSING} [b]", ["a", "b"]),
        ("{ x = 1 } { y: 2 }", {"x": "1", "y": "2"}),
    ],
)
def test_value_is_parsed_without_type_conversion(literal, expected, ending):
    assert resolve_hocon(f"key = {literal}{ending}") == {"key": expected}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a = kept\na = ${?MISSING}\na = ${?ABSENT}", "kept"),
        ("a = ${MISSING}\na = ${?REGION}", "eu"),
        ("a { l = [1] }\na.l += 2", {"l": ["1", "2"]}),
        ("a += { n = 1 }\na += { n = 2 }", [{"n": "1"}, {"n": "2"}]),
        ("a { l = [1] }\na { l = ${a.l} [2] }", {"l": ["1", "2"]}),
        ('a = "5/"${period}\nperiod = 2s', "5/2s"),
        ("b { x = 1, l = [1] }\na = ${b} { y = ${a.x}, l += 2 }", {"x": "1", "l": ["1", "2"], "y": "1"}),
        ("b { x { p = 1 } }\nc { x { q = 2 } }\na = ${b} ${c}", {"x": {"p": "1", "q": "2"}}),
        ("a { x = 1 }\na = null\na { y = 2 }", {"y": "2"}),
        ('a."b.c".d = 1', {"b.c": {"d": "1"}}),
        ("REGION = us\na = ${REGION}", "us"),
        ("REGION = ${REGION}\na = ${REGION}", "eu"),
        ("a { x = 1 }\n" + "a = ${a} { y = 2 }\n" * 40, {"x": "1", "y": "2"}),
        ("a += x\n" * 1500, ["x"] * 1500),
    ],
    ids=lambda value: str(value)[:40],
)
def test_duplicate_keys_and_substitutions_are_merged(text, expected):
    assert resolve_hocon(text)["a"] == expected


def test_find_unresolved_yields_every_unset_variable():
    data = resolve_hocon('a = ${ONE}":"${TWO}\nb = [${THREE}]\nc = ${FOUR}\nc { d = 1 }')
    assert [substitution.name for substitution in find_unresolved(data)] == ["ONE", "TWO", "THREE", "FOUR"]


@pytest.mark.parametrize(
    ("text", "line", "hint"),
    [
        ("a =\nb = 1", 2, "a value for the key before it"),
        ("x {\n a =\n}", 2, "has no value"),
        ("a { b = 1 }\n}\nc = 2", 2, "unmatched closing bracket"),
        ("a {\n b = 1", 2, "unexpected end of input"),
        ("a { b: 1 c: 2 }", 1, "a comma"),
        ("\na = orders.*", 2, "double quotes"),
        ("a = $SYS.events", 1, "in quotes"),
        ("/* note */\na = 1", 1, "# or //"),
        ("a = 1 /* note */", 1, "# or //"),
        ('a = "hush-hush\nb = 1', 1, "not closed"),
        ("a = hush-hush@home", 1, "double quotes"),
        ("a = 'hush-hush'", 1, "single quotes"),
        ("a = \u201chush-hush\u201d", 1, "curly quote"),
        ("a\xa0= 1", 1, "invisible"),
        (r'a = "C:\hush-hush"', 1, "backslash"),
        (r'a = "\ud800"', 1, "backslash"),
        ("a = ${KEY:-hush-hush}", 1, "for a default"),
        ("\na = [x] ${KEY}", 2, "cannot concatenate"),
        ("a = ${KEY} { b = 1 }", 1, "cannot concatenate"),
        ("a = [{ b = 1 } { b = 2 }]", 1, "a comma"),
        ("a = x\na += y", 2, "appends to a list"),
        ("a { b = ${a} }", 1, "circular substitution"),
        ("[1]", 1, "is a list"),
        ('\ninclude url("http://localhost:1/hush-hush")', 2, "only files"),
        ('include "https://localhost:1/hush-hush"', 1, "only files"),
        ('include package("json:x.conf")', 1, "only files"),
        ('a = [include "x.conf"]', 1, "inside a block"),
    ],
)
def test_syntax_error_has_line_and_hint_but_omits_input(text, line, hint):
    with pytest.raises(ConfigError) as exc_info:
        resolve_hocon(text)
    [error] = exc_info.value.errors
    assert error.startswith(f"app.conf, line {line},")
    assert hint in error
    assert "hush" not in error


_JSON = st.recursive(
    st.text() | st.none(),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.dictionaries(st.text(), _JSON, max_size=3), st.sampled_from([None, 2, "\t"]), st.booleans())
@pytest.mark.slow
def test_json_parses_as_hocon(data, indent, ascii_only):
    assert resolve_hocon(json.dumps(data, indent=indent, ensure_ascii=ascii_only)) == data


_FRAGMENTS = [
    *("{", "}", "[", "]", "=", ":", "+=", ",", "\n", " ", '"', '"""', "\\", "#", "//", ".", "${", "${a}"),
    *("${?b}", "a", "b", "null", "include ", "forwarder", "subscriptions", "defaults", "retry", "\x00"),
]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.sampled_from(_FRAGMENTS), max_size=14).map("".join))
def test_any_text_parses_or_raises_config_error(text):
    with suppress(ConfigError):
        assert parse_config(text).subscriptions
