"""JetStream state. The API cannot import timestamps or consumer state, so the store directory is archived."""

import base64
import contextlib
import re
import tarfile

from tests.contract.golden.files import FIXTURE_DIRECTORY, decode_bytes
from tests.contract.golden.schema import describe_value
from tests.harness import JetStream, NatsServer

ARCHIVE_PATH = FIXTURE_DIRECTORY / "nats" / "store.tar.xz"
# Small, so that a record of a few kilobytes is stored in chunks.
SERVER_CONFIG = "max_payload: 4096"
STREAM_CONFIG_KEYS = (
    "description",
    "subjects",
    "retention",
    "storage",
    "discard",
    "max_age",
    "max_msgs_per_subject",
)
CONSUMER_CONFIG_KEYS = "durable_name", "filter_subject", "ack_policy"


def create_broker(directory):
    return JetStream(NatsServer(directory, SERVER_CONFIG))


def archive_store(directory):
    """Archive the store of the stopped server in `directory`."""

    def remove_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(ARCHIVE_PATH, "w:xz") as archive:
        archive.add(directory / "jetstream", "jetstream", filter=remove_owner)


@contextlib.contextmanager
def open_recorded_broker(directory):
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(directory)
    with create_broker(directory) as broker:
        yield broker


def dump_state(broker):
    return {name: _dump_stream(broker, name) for name in sorted(broker.list_streams())}


def _dump_stream(broker, name):
    info = broker.call_api(f"STREAM.INFO.{name}", deleted_details=True)
    state = info["state"]
    sequences = range(state["first_seq"], state["last_seq"] + 1) if state["messages"] else ()
    return {
        "config": {key: info["config"][key] for key in STREAM_CONFIG_KEYS},
        "consumers": [
            {
                "config": {key: consumer["config"][key] for key in CONSUMER_CONFIG_KEYS},
                "delivered_sequence": consumer["delivered"]["stream_seq"],
                "unacked_count": consumer["num_ack_pending"],
            }
            for consumer in broker.list_consumers(name)
        ],
        "messages": [
            _dump_message(broker.call_api(f"STREAM.MSG.GET.{name}", seq=sequence)["message"])
            for sequence in sequences
            if sequence not in state.get("deleted", ())
        ],
    }


def _dump_message(message):
    header_block, data = (decode_bytes(base64.b64decode(message.get(key, ""))) for key in ("hdrs", "data"))
    return {
        "sequence": message["seq"],
        "time": message["time"],
        "subject": message["subject"],
        "headers": dict(line.split(": ", 1) for line in header_block.split("\r\n")[1:] if line),
        "data": data,
    }


def describe_state(state):
    for name, stream in state.items():
        is_internal = stream["config"]["subjects"][0].startswith("_SHF.")
        for key, value in stream["config"].items():
            # The description of a source stream is the managed-stream marker. The others are free text.
            if key != "description" or not is_internal:
                yield f"stream {name} {key} = {value!r}"
        for consumer in stream["consumers"]:
            yield f"stream {name} consumer {consumer['config']}"
        data_by_sequence = {message["sequence"]: message["data"] for message in stream["messages"]}
        for message in stream["messages"]:
            # Replays are stored concurrently, so their sequences vary.
            subject = re.sub(r"index\.replay\.\d+", "index.replay.<sequence>", message["subject"])
            path, headers = f"stream {name} message {subject}", message["headers"]
            yield path
            yield from (f"{path} header {header}" for header in headers if header.startswith("Shf-"))
            if "Shf-Name" in headers:
                yield f"{path} header Shf-Name = {headers['Shf-Name']}"
            if not message["subject"].endswith(".part"):
                chunk_sequences = filter(None, headers.get("Shf-Parts", "").split(","))
                chunks = [data_by_sequence[int(sequence)] for sequence in chunk_sequences]
                yield from describe_value(path, "".join([message["data"], *chunks]))
