import asyncio

import pytest

from shf.brokers.nats import stored_subjects
from shf.brokers.nats.api import ApiError
from shf.brokers.nats.stream import Stream


class OfflineOriginApi:
    def __init__(self, responds):
        self._responds = responds

    async def get_stream_info(self, _name):
        if not self._responds:
            await asyncio.Event().wait()
        raise ApiError("JetStream: stream is offline")


@pytest.mark.parametrize("responds", [True, False])
def test_mirror_of_an_offline_origin_can_have_any_subject(monkeypatch, responds):
    monkeypatch.setattr(stored_subjects, "UPSTREAM_TIMEOUT", 0.01)
    mirror = Stream("COPY", {"mirror": {"name": "ORDERS"}})

    assert asyncio.run(stored_subjects.list_stored_subjects(OfflineOriginApi(responds), mirror)) == [">"]
