"""Redis state, as JSON."""

import contextlib

from tests.contract.golden.files import decode_bytes, encode_text, read_fixture
from tests.contract.golden.schema import describe_value
from tests.harness import Redis

REQUEUE_CONSUMER = "handed-back"
# A random process ID, and a count that depends on prefetching.
VARIABLE_STATE_FIELDS = frozenset({"turn", "passed"})


def create_broker(directory):
    return Redis(directory)


@contextlib.contextmanager
def open_recorded_broker(directory):
    with create_broker(directory) as broker:
        for key, entry in read_fixture("redis", "state").items():
            _load_key(broker.client, key, entry)
        yield broker


def _load_key(client, key, entry):
    match entry["type"]:
        case "string":
            # A relative TTL, so that the fixture does not expire.
            client.set(key, encode_text(entry["value"]), px=entry["ttl_ms"])
        case "hash":
            client.hset(key, mapping=_encode_fields(entry["fields"]))
        case "zset":
            client.zadd(key, entry["scores"])
        case "stream":
            _load_stream(client, key, entry)


def _load_stream(client, key, stream):
    if not stream["entries"] and not stream["groups"]:
        client.xadd(key, {"placeholder": ""}, id="0-1", maxlen=0, approximate=False)  # creates it empty
    for entry_id, fields in stream["entries"].items():
        client.xadd(key, _encode_fields(fields), id=entry_id)
    for name, group in stream["groups"].items():
        client.xgroup_create(key, name, group["last_delivered_id"], mkstream=True)
        for entry in group["pending"]:
            options = {"retrycount": entry["delivery_count"], "force": True, "justid": True}
            client.xclaim(key, name, entry["consumer"], 0, [entry["id"]], **options)
    counters = "ENTRIESADDED", stream["entries_added"], "MAXDELETEDID", stream["max_deleted_id"]
    client.execute_command("XSETID", key, stream["last_id"], *counters)


def dump_state(broker):
    return {key.decode(): _dump_key(broker.client, key) for key in sorted(broker.client.keys())}


def _dump_key(client, key):
    match key_type := client.type(key).decode():
        case "string":
            ttl_ms = client.pttl(key)
            content = {"value": decode_bytes(client.get(key)), "ttl_ms": ttl_ms if ttl_ms > 0 else None}
        case "hash":
            content = {"fields": _decode_fields(client.hgetall(key))}
        case "zset":
            pairs = client.zrange(
                key, 0, -1, withscores=True, score_cast_func=lambda score: int(float(score))
            )
            content = {"scores": {member.decode(): score for member, score in pairs}}
        case "stream":
            content = _dump_stream(client, key)
        case _:
            content = {}
    return {"type": key_type} | content


def _dump_stream(client, key):
    info = client.xinfo_stream(key)
    return {
        "last_id": info["last-generated-id"].decode(),
        "max_deleted_id": info["max-deleted-entry-id"].decode(),
        "entries_added": info["entries-added"],
        "entries": {entry_id.decode(): _decode_fields(fields) for entry_id, fields in client.xrange(key)},
        "groups": {
            group["name"].decode(): {
                "last_delivered_id": group["last-delivered-id"].decode(),
                "pending": [
                    {
                        "id": entry["message_id"].decode(),
                        "consumer": entry["consumer"].decode(),
                        "delivery_count": entry["times_delivered"],
                    }
                    for entry in client.xpending_range(key, group["name"], "-", "+", 100)
                ],
            }
            for group in client.xinfo_groups(key)
        },
    }


def _decode_fields(fields):
    return {decode_bytes(name): decode_bytes(value) for name, value in fields.items()}


def _encode_fields(fields):
    return {encode_text(name): encode_text(value) for name, value in fields.items()}


def describe_state(state):
    for key, entry in state.items():
        yield f"{key} is a {entry['type']}"
        match entry["type"]:
            case "string":
                yield f"{key} has a TTL: {entry['ttl_ms'] is not None}"
                yield from describe_value(key, entry["value"])
            case "hash":
                for name, value in entry["fields"].items():
                    yield f"{key} {name}"
                    if name not in VARIABLE_STATE_FIELDS:
                        yield from describe_value(f"{key} {name}", value)
            case "zset":
                for member, score in entry["scores"].items():
                    yield f"{key} {'<process>' if key.endswith(':leases') else member} = {score}"
            case "stream":
                yield from _describe_stream(key, entry)


def _describe_stream(key, stream):
    for fields in stream["entries"].values():
        if "record" in fields:
            # The released version reads the record from the last field, whatever its name.
            yield f"{key} last entry field is {list(fields)[-1]}"
        for name, value in fields.items():
            yield from describe_value(f"{key} entry {name}", value)
    for name, group in stream["groups"].items():
        yield f"{key} group {name}"
        if any(entry["consumer"] == REQUEUE_CONSUMER for entry in group["pending"]):
            yield f"{key} group {name} consumer {REQUEUE_CONSUMER}"
