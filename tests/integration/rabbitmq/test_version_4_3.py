"""RabbitMQ 4.3's behavior, simulated by a proxy in front of an older server."""

import pamqp.frame
from pamqp.commands import Basic
from pamqp.header import ContentHeader

from tests.harness import HANG, Proxy, wait_until

FRAME_OVERHEAD_BYTES = 8


class ConsumerTimeoutProxy(Proxy):
    """Cancels the consumer at its next delivery if `should_cancel`, and adds `x-acquired-count`."""

    def __init__(self, target_port):
        super().__init__(target_port)
        self.should_cancel = False
        self.redelivery_count = 0

    def _create_response_filter(self):
        buffer = bytearray()

        def rewrite_frames(data):
            buffer.extend(data)
            output = b""
            while len(buffer) >= (size := int.from_bytes(buffer[3:7]) + FRAME_OVERHEAD_BYTES):
                _, channel, frame = pamqp.frame.unmarshal(bytes(buffer[:size]))
                output += self._rewrite_frame(channel, frame) or buffer[:size]
                del buffer[:size]
            return output

        return rewrite_frames

    def _rewrite_frame(self, channel, frame):
        """Return the bytes that replace `frame`, or None."""
        headers = (frame.properties.headers or {}) if isinstance(frame, ContentHeader) else {}
        if "order" in headers and headers.get("x-delivery-count"):
            self.redelivery_count += 1
            headers["x-acquired-count"] = headers.pop("x-delivery-count")
            return pamqp.frame.marshal(frame, channel)
        if isinstance(frame, Basic.Deliver) and self.should_cancel and frame.routing_key.startswith("orders"):
            self.should_cancel = False
            cancel = Basic.Cancel(frame.consumer_tag, nowait=True)
            return pamqp.frame.marshal(cancel, channel) + pamqp.frame.marshal(frame, channel)
        return None


def test_consumer_timeout_that_cancels_consumer_repeats_no_request_in_flight(system, endpoint, enter_context):
    proxy = enter_context(ConsumerTimeoutProxy(system.broker.ports[0]))
    system.forwarder = system.broker.build_config([proxy.port])
    endpoint.respond = HANG
    system.start(timeout="1m")
    system.publish([b"slow"], {"order": 1})
    endpoint.wait_for_requests(1)

    proxy.should_cancel = True
    system.publish([b"next"])
    wait_until(lambda: proxy.redelivery_count)
    endpoint.wait_for_requests(2)
    endpoint.release()

    system.wait_until_finished()
    assert endpoint.bodies == [b"slow", b"next"]
