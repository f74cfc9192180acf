"""The broker contract, implemented on NATS JetStream."""

from shf.brokers.nats.broker import NatsBroker

__all__ = ["NatsBroker"]
