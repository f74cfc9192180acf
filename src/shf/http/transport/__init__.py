"""Connections and their pools. Parsing, TLS and HTTP/2 framing are done by libraries."""
