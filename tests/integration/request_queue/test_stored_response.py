"""The stored format of a response, which other releases must be able to read."""

import pytest

from shf.request_queue.responses import StoredResponse

RESPONSE = StoredResponse(201, 2, received_at=17, is_truncated=False, redacted_body=b"***", body=b"s3cret")
RECORD = (
    b'{"status": 201, "attempt": 2, "received": 17, "truncated": false, "masked": 3, "body": 6, "format": 1}'
    b"\n***s3cret"
)


def test_response_is_encoded_and_decoded_in_format_1():
    assert RESPONSE.encode() == RECORD
    assert StoredResponse.decode(RECORD) == RESPONSE


@pytest.mark.parametrize("record", [b"", b"[]\n", b"{}\n", RECORD.replace(b'"format": 1', b'"format": 2')])
def test_unreadable_record_is_decoded_as_none(record):
    assert StoredResponse.decode(record) is None
