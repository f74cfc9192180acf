"""The `shf` command."""
