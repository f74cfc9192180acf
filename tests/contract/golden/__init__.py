"""Compatibility with the broker state and heartbeats of a released shf. See README.md."""
