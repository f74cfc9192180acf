from structlog.testing import capture_logs

from shf.brokers.errors import BrokerError
from shf.config import SubscriptionConfig
from shf.core.clock import SYSTEM_CLOCK
from shf.core.models import DeliveryResult, ErrorKind
from shf.delivery.events import BrokerLogger, ConnectionLogger, DeliveryLogger
from shf.delivery.stats import DeliveryStats

SUBSCRIPTION = SubscriptionConfig(subject="a", endpoint="http://127.0.0.1:1/")


def test_frequent_disconnects_log_one_warning():
    with capture_logs() as lines:
        logger = ConnectionLogger(SUBSCRIPTION, BrokerLogger("nats"))

        def get_warnings_after(disconnect_count):
            for _ in range(disconnect_count):
                logger.log_disconnected(BrokerError("the server ended the pull"), was_connected=True)
            return [line["cause"] for line in lines if line["log_level"] == "warning"]

        assert get_warnings_after(1) == []
        assert get_warnings_after(20) == ["the server ended the pull"]


def test_rejected_reply_is_not_attributed_to_the_endpoint():
    cause = DeliveryResult(None, error_kind=ErrorKind.REPLY_NOT_STORED, detail="no permission")
    with capture_logs() as lines:
        DeliveryLogger(SUBSCRIPTION, DeliveryStats(), SYSTEM_CLOCK).log_outage_started("", cause)

    assert [line["event"] for line in lines] == ["reply not stored"]
