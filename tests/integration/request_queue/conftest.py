import pytest


@pytest.fixture(params=["nats", "redis"])
def broker_kind(request):
    return request.param
