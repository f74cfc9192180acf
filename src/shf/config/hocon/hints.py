"""Error messages for HOCON syntax errors."""


def get_syntax_hint(remaining_text: str) -> str:
    """Return the likely cause of a syntax error at the start of `remaining_text`, and its fix.

    The result never quotes `remaining_text`, which may be part of a secret.
    """
    if not remaining_text.strip():
        return "unexpected end of input: close each { and [, and give the last key a value"
    if remaining_text.startswith("/*"):
        return "HOCON has no /* */ comments: start each line with # or //, or put the value in double quotes"
    char = remaining_text[0]
    if char in "\u201c\u201d":
        return 'unexpected curly quote: write a straight "'
    if not char.isprintable() and char != "\n":
        return "unexpected invisible character, such as a no-break space: remove it"
    if char in "}]":
        return "unmatched closing bracket: remove it, or add the missing bracket or value before it"
    if char == '"' and remaining_text.partition("\n")[0].count('"') % 2:
        return 'this quote is not closed on its line: add the closing "'
    if char == "$":
        return 'write a variable as ${NAME} after a key and =, and other text with a $ in quotes: "$SYS.>"'
    if char in "=:":
        return (
            "expected a new line or a comma before this key, or a value for the key before it; "
            "put a value that contains = or : in double quotes"
        )
    if char in "*?!@&^`+\\":
        return 'put a value that contains any of * ? ! @ & ^ ` + \\ in double quotes, such as "orders.*"'
    return "expected key = value or key { ... }; put text with commas or special characters in double quotes"
