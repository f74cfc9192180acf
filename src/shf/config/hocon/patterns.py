"""Regular expressions for the tokens of HOCON."""

QUOTED = r'"(?:[^"\\\n]+|\\.)*+"'
TRIPLE_QUOTED = r'"""(?s:.*?)"{3,}'
_UNQUOTED_CHAR = r'[^\s"$\\{}\[\]=,+#`^?!@*&:/\u201c\u201d]'
# HOCON allows no colon outside quotes. The colons of host:4222 and http://host/path are unambiguous and
# are accepted. A colon before a space means that a comma or a value is missing.
UNQUOTED = rf"(?:{_UNQUOTED_CHAR}+|://(?:{_UNQUOTED_CHAR}+|/|:(?!\s))*+|:(?!\s)|/(?![/*]))++"
SCALAR = rf"(?>{TRIPLE_QUOTED}|{QUOTED}|{UNQUOTED})[ \t]*+"
# Adjacent scalars and substitutions.
CONCATENATION = rf'(?!include [\w( ]*")(?:{SCALAR}|\$\{{[^}}]+\}}[ \t]*+)++'
COMMENT = r"(?:#|//).*"
_KEY_WORD = r"(?:[\w-]+|/(?![/*]))++"
_KEY_SEGMENT = rf"{QUOTED}|{_KEY_WORD}(?: +{_KEY_WORD})*+"
KEY = rf"(?:{_KEY_SEGMENT})(?:\.(?:{_KEY_SEGMENT}))*+"
