"""Writes to a subscription's dead-letter queue."""

from shf.brokers.errors import BrokerConnectionError
from shf.brokers.rabbitmq.codec import encode_dead_letter
from shf.brokers.rabbitmq.errors import NotFoundError
from shf.brokers.rabbitmq.publisher import Publisher
from shf.brokers.rabbitmq.topology import Topology
from shf.core.models import DeadLetter


async def store_dead_letter(
    dead_letter: DeadLetter, queue: str, topology: Topology, publisher: Publisher
) -> None:
    """Return once `queue` has confirmed `dead_letter`. A cursor deletes any second copy."""

    async def publish() -> None:
        await publisher.publish(queue, [encode_dead_letter(dead_letter)])

    await topology.wait_until_durable(queue)
    try:
        await publish()
    except NotFoundError:
        topology.invalidate(queue)
        await topology.ensure_queue(queue)
        await topology.wait_until_durable(queue)
        await publish()
    except BrokerConnectionError:
        # It may be stored. After an error the caller can resend the request, and create a second record.
        await publish()
