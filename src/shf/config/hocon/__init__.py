"""Parses HOCON text into plain data: `parser`, then `document` (includes), then `substitution`."""
