"""Messages stored before a forwarder starts, so that no publisher competes with it."""

import itertools
import os


class Backlog:
    def __init__(self, broker):
        self.broker = broker
        self.subject = broker.create_subject()
        self.message_count = 0
        self.max_payload_size = 0
        self.proxy_ports = None  # if set, forwarders connect to these, not to the broker
        self._batches = []

    def build_config(self):
        return self.broker.build_config(self.proxy_ports)

    def add(self, count, size=512, headers=None, create_payload=os.urandom):
        self._batches.append(batch := (count, create_payload(size), headers))
        self._publish(*batch)
        self.message_count += count
        self.max_payload_size = max(self.max_payload_size, size)

    def count_acked(self):
        return self.message_count - self.broker.count_unfinished(self.subject)

    def rewind(self):
        """Make the next forwarder start from the first message."""
        if self.broker.has_durable_consumer:
            self.broker.delete_consumer(self.subject)
        elif self.count_acked():  # a queue deletes acked messages
            self.broker.delete_stale_state()
            self.subject = self.broker.create_subject()
            for batch in self._batches:
                self._publish(*batch)

    def _publish(self, count, payload, headers):
        self.broker.publish_many(self.subject, itertools.repeat(payload, count), headers)
