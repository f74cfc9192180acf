"""A small blocking NATS client. Unlike the libraries, it accepts any bytes as a subject or header."""

import itertools
import json
import socket
import uuid

from tests.harness.ports import HOST

_PIPELINE_DEPTH = 500  # requests sent before their responses are read


class NatsError(Exception):
    """The server returned an error, or the request had no responders."""


class NatsClient:
    def __init__(self, port, *, login=None, tls=None, timeout=10):
        self._inbox = f"_INBOX.{uuid.uuid4().hex}".encode()
        self._socket = socket.create_connection((HOST, port), timeout)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._reader = self._socket.makefile("rb")
        try:
            self.info = json.loads(self._read_line().removeprefix(b"INFO "))
            if tls:
                self._socket = tls.wrap_socket(self._socket, server_hostname=HOST)
                self._reader = self._socket.makefile("rb")
            options = {"verbose": False, "headers": True, "no_responders": True}
            # `login` is a function if authentication requires signing the server's nonce.
            options |= login(self.info) if callable(login) else login or {}
            self._socket.sendall(b"CONNECT %s\r\nSUB %s 1\r\n" % (json.dumps(options).encode(), self._inbox))
        except BaseException:
            self.close()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._reader.close()
        self._socket.close()

    def request(self, subject, body=b"", headers=None):
        """Send one request and return its JSON response."""
        return self.request_many(subject, [body], headers)[0]

    def request_many(self, subject, bodies, headers=None):
        subject_and_inbox = b"%s %s" % (_to_bytes(subject), self._inbox)
        header_block = b"".join(
            b"%s: %s\r\n" % (_to_bytes(name), _to_bytes(value)) for name, value in (headers or {}).items()
        )
        header_block = header_block and b"NATS/1.0\r\n%s\r\n" % header_block
        responses = []
        bodies = iter(bodies)
        while batch := list(itertools.islice(bodies, _PIPELINE_DEPTH)):
            self._socket.sendall(
                b"".join(_encode_publish(subject_and_inbox, header_block, _to_bytes(body)) for body in batch)
            )
            responses += [self._read_response() for _ in batch]
        return responses

    def _read_response(self):
        while not (line := self._read_line()).startswith((b"MSG", b"HMSG")):
            if line.startswith(b"PING"):
                self._socket.sendall(b"PONG\r\n")
            elif line.startswith(b"-ERR"):
                raise NatsError(line.decode().strip())
        fields = line.split()
        header_size = int(fields[-2]) if fields[0] == b"HMSG" else 0
        message = self._reader.read(int(fields[-1]) + 2)[:-2]
        if len(message) == header_size:
            raise NatsError(f"no responders: {message!r}")
        response = json.loads(message[header_size:])
        if "error" in response:
            raise NatsError(response["error"])
        return response

    def _read_line(self):
        if line := self._reader.readline():
            return line
        raise ConnectionError("the server closed the connection")


def _encode_publish(subject_and_inbox, headers, body):
    if headers:
        return b"HPUB %s %d %d\r\n%s%s\r\n" % (
            subject_and_inbox,
            len(headers),
            len(headers) + len(body),
            headers,
            body,
        )
    return b"PUB %s %d\r\n%s\r\n" % (subject_and_inbox, len(body), body)


def _to_bytes(text):
    return text if isinstance(text, bytes) else text.encode()
