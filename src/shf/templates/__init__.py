"""Jinja templates and expressions, run by MiniJinja, in which a message's data stays data."""
