"""Filters, displays, replays and deletes dead letters, for the CLI and the admin API."""
