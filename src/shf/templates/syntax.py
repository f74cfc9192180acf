"""What the config needs to know about a template's source without loading the engine."""

import re
from collections.abc import Iterator

from shf.core.redaction import REDACTED

TAG_PATTERN = re.compile(r"(\{\{.*?}}|\{%.*?%})", re.DOTALL)
RAW_BLOCK_PATTERN = re.compile(r"\{%[-+]?\s*raw\s*[-+]?%}(.*?)\{%[-+]?\s*endraw\s*[-+]?%}", re.DOTALL)
STRING_LITERAL_PATTERN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'""")
SECRET_NAME_PATTERN = re.compile(r"token|secret|password|key|auth|credential|signature", re.IGNORECASE)
# Such as order.paid, X-Tenant or EUR. Any other literal may be a secret.
_WORDS_PATTERN = re.compile(r"(?:[A-Z]?[a-z]*+(?:[ ._/-]|$))*+|.{0,7}")
_ASSIGNMENT_PATTERN = re.compile(r"""(?<![\w-])([\w-]++)["']?\s*[=:]\s*["']?([^\s"'&,;<]+)""")
_TOKEN_PATTERN = re.compile(r"[\w+/=.~-]{16,}")
_ORIGIN_PATTERN = re.compile(r"(?:[^/?#]*//)?[^/?#]*")
_NUMBER_COMPARISON_PATTERN = re.compile(
    rf"(?P<string>{STRING_LITERAL_PATTERN.pattern})"
    r"|(?P<number_on_right>[<>]=?(?=\s*-?\d))"
    r"|(?<![\w.])\d[\w.]*\s*[<>]=?+(?!\s*-?\d)"
)
_RAW_BLOCK_OR_TAG_PATTERN = re.compile(f"{RAW_BLOCK_PATTERN.pattern}|{TAG_PATTERN.pattern}", re.DOTALL)
MESSAGE_VARIABLES = frozenset(
    {"subject", "subject_tokens", "sequence", "timestamp", "key", "headers", "text", "json"}
)
RESPONSE_VARIABLES = frozenset({"response"})


def is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def split_endpoint(url: str) -> tuple[str, str]:
    """Return the scheme and authority of `url`, and its path and query."""
    match = _ORIGIN_PATTERN.match(url)
    assert match is not None
    return match[0], url[match.end() :]


def list_literals(source: str) -> list[str]:
    """Return the parts of `source` that are outside its tags."""
    return TAG_PATTERN.split(source)[::2]


def escape_text(text: str) -> str:
    """Return a template that renders as `text`."""
    return re.sub(r"\{+%?", lambda match: f"{{% raw %}}{match[0]}{{% endraw %}}", text)


def get_constant(source: str) -> str | None:
    """Return what `source` renders as if it has no tag outside raw blocks, or else None."""
    return None if is_template(RAW_BLOCK_PATTERN.sub("", source)) else RAW_BLOCK_PATTERN.sub(r"\1", source)


def require_numbers_in_comparisons(source: str) -> str:
    """Add 0 to each value that is compared with a number, which fails for any other type.

    MiniJinja orders values by type first, so a filter would take "50" > 100 for true, and report nothing.
    """

    def rewrite_comparison(match: re.Match[str]) -> str:
        if match["string"]:
            return match[0]
        return f" + 0 {match[0]}" if match["number_on_right"] else f"{match[0]} 0 + "

    return _RAW_BLOCK_OR_TAG_PATTERN.sub(
        lambda match: _NUMBER_COMPARISON_PATTERN.sub(rewrite_comparison, match[0]) if match[2] else match[0],
        source,
    )


def redact_expression(expression: str) -> str:
    return STRING_LITERAL_PATTERN.sub(
        lambda match: match[0] if _WORDS_PATTERN.fullmatch(match[0][1:-1]) else f'"{REDACTED}"', expression
    )


def redact_tags(source: str) -> str:
    return TAG_PATTERN.sub(lambda match: redact_expression(match[0]), source)


def find_expression_secrets(expression: str) -> Iterator[str]:
    """Yield the string literals that `redact_expression` removes."""
    texts = (literal[1:-1] for literal in STRING_LITERAL_PATTERN.findall(expression))
    return (text for text in texts if not _WORDS_PATTERN.fullmatch(text))


def find_template_secrets(source: str) -> Iterator[str]:
    """Yield the constants of `source` that look like a token, or that follow a name such as `password`."""
    yield from find_expression_secrets(" ".join(TAG_PATTERN.findall(source)))
    for literal in list_literals(source):
        yield from (token for token in _TOKEN_PATTERN.findall(literal) if not _WORDS_PATTERN.fullmatch(token))
        for name, value in _ASSIGNMENT_PATTERN.findall(literal):
            if SECRET_NAME_PATTERN.search(name):
                yield value
