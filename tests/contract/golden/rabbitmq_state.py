"""RabbitMQ state, as JSON."""

import base64
import json
import zlib

from pamqp.commands import Basic

from tests.contract.golden.files import decode_bytes, encode_text, read_fixture
from tests.contract.golden.schema import describe_value

PROPERTY_NAMES = "message_id", "delivery_mode", "expiration", "content_type"
# AMQP cannot list queues or read their arguments. Base64 avoids Erlang's string escapes.
LIST_QUEUES_EXPRESSION = """
Arguments = fun(Q) -> maps:from_list([{Key, Value} || {Key, _, Value} <- amqqueue:get_arguments(Q)]) end,
Queues = [{element(4, amqqueue:get_name(Q)), Arguments(Q)}
          || Q <- rabbit_amqqueue:list(), amqqueue:is_durable(Q), amqqueue:get_exclusive_owner(Q) =:= none],
binary_to_list(base64:encode(iolist_to_binary(rabbit_json:encode(maps:from_list(Queues)))))
"""


def load_state(broker):
    async def load_queues(channel):
        for name, queue in read_fixture("rabbitmq", "state").items():
            await channel.queue_declare(name, durable=True, arguments=queue["arguments"])
            for message in queue["messages"]:
                await _publish_message(channel, name, message)

    broker.run_on_channel(load_queues)


def expire_retries(broker):
    """Make the waiting retries due. Loading restarts their TTL, so each is republished with one of 1 ms."""

    async def republish_retries(channel):
        for name in read_fixture("rabbitmq", "state"):
            if ".retry." in name:
                for message in await _consume_messages(channel, name):
                    message["properties"]["expiration"] = "1"
                    await _publish_message(channel, name, message)

    broker.run_on_channel(republish_retries)


def dump_state(broker):
    """Return every durable queue with its messages. This empties the queues."""
    arguments_by_queue = json.loads(base64.b64decode(broker.server.evaluate(LIST_QUEUES_EXPRESSION)))

    async def dump_queues(channel):
        return {
            name: {"arguments": arguments, "messages": await _consume_messages(channel, name)}
            for name, arguments in sorted(arguments_by_queue.items())
        }

    return broker.run_on_channel(dump_queues)


async def _consume_messages(channel, queue):
    messages = []
    while not isinstance((message := await channel.basic_get(queue, no_ack=True)).delivery, Basic.GetEmpty):
        properties = message.header.properties
        headers = {
            name: {"base64": base64.b64encode(value).decode()}
            if isinstance(value, bytes | bytearray)
            else value
            for name, value in (properties.headers or {}).items()
            # The server adds the first two on delivery. The third is optional, and random.
            if name not in ("x-delivery-count", "x-acquired-count", "shf-copy")
        }
        values = {name: value for name in PROPERTY_NAMES if (value := getattr(properties, name))}
        messages.append({"properties": values, "headers": headers, "body": decode_bytes(message.body)})
    return messages


async def _publish_message(channel, queue, message):
    headers = {
        name: bytearray(base64.b64decode(value["base64"])) if isinstance(value, dict) else value
        for name, value in message["headers"].items()
    }
    properties = Basic.Properties(headers=headers, **message["properties"])
    await channel.basic_publish(encode_text(message["body"]), routing_key=queue, properties=properties)


def describe_state(state):
    for name, queue in state.items():
        yield from (f"queue {name} argument {key} = {value!r}" for key, value in queue["arguments"].items())
        for message in queue["messages"]:
            yield from (f"queue {name} property {key}" for key in message["properties"])
            yield from describe_value(f"queue {name} body", message["body"])
            for header, value in message["headers"].items():
                path = f"queue {name} header {header}"
                if isinstance(value, dict):
                    text = decode_bytes(zlib.decompress(base64.b64decode(value["base64"])))
                    yield from describe_value(f"{path} (zlib)", text)
                elif isinstance(value, str):
                    yield from describe_value(path, value)
                else:
                    yield f"{path} = {value!r}"
