"""The broker contract on RabbitMQ (AMQP 0-9-1)."""

from shf.brokers.rabbitmq.broker import RabbitMQBroker

__all__ = ["RabbitMQBroker"]
