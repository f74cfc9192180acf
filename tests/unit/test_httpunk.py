"""The internals of httpunk that shf.http.transport.http2 and http2_backend depend on."""

import hashlib
import inspect

import pytest
from httpunk.asyncio import H2ClientProtocol
from httpunk.h2.client import Connection, H2Connection
from httpunk.h2.stream import Stream


@pytest.mark.parametrize(
    ("definition", "expected_hash"),
    [
        (H2ClientProtocol._make_client, "c930b02ee453"),
        (H2Connection.send_request, "7515007b37b4"),
        (Connection._open_stream, "23d7b2d5f92f"),
        (Connection._send_body_inline, "05d2fed75f12"),
        (Connection._send_data, "6143a488f292"),
        (Connection._flush, "630940b3626b"),
        (Connection._dispatch, "51ff5925417e"),
        (Connection._aiter_body, "f4746f0ecd9e"),
        (Connection._aclose_body, "923119065b59"),
        (Connection._reset, "fb49b0dc2d0c"),
        (Connection._stopped_error, "8ea3c9bf2f26"),
        (Stream.__init__, "3bcff329570f"),
    ],
)
def test_library_code_is_unchanged(definition, expected_hash):
    """After a failure, compare the new library code with Http2Connection, and then update `expected_hash`."""
    assert hashlib.sha256(inspect.getsource(definition).encode()).hexdigest()[:12] == expected_hash
