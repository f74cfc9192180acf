"""Compares shf with a minimal Go forwarder, on one machine and in one run. See README.md."""
