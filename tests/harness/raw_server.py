"""A TCP server whose behavior a test scripts byte by byte, with a thread for each connection."""

import contextlib
import re
import socket
import struct
import threading

from tests.harness.ports import HOST, get_free_port

OK_RESPONSE = b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n"


class RawConnection:
    def __init__(self, sock, index):
        self.socket = sock
        self.index = index  # 0 for the server's first connection
        self._reader = sock.makefile("rb")

    def read_head(self):
        """Return the next request's head. Raise EOFError if the client has closed the connection."""
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            if not (line := self._reader.readline()):
                raise EOFError
            head += line
        return head

    def read_body(self, head):
        match = re.search(rb"(?im)^content-length: (\d+)", head)
        return self._reader.read(int(match[1])) if match else b""

    def read_request(self):
        head = self.read_head()
        return head, self.read_body(head)

    def write(self, data):
        self.socket.sendall(data)

    def wait_for_close(self):
        self._reader.read()

    def close(self, *, reset=False):
        if reset:
            self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._reader.close()
        self.socket.close()


class RawServer:
    """Calls `handle` with each RawConnection, and closes that when `handle` returns."""

    def __init__(self, handle, *, tls=None, host=HOST, port=None):
        self.port = port or get_free_port()
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}/hook"
        self.connection_count = 0
        self.closed_count = 0
        self._handle = handle
        self._tls_context = tls
        self._lock = threading.Lock()
        self._listener = socket.create_server((host, self.port), backlog=1024)
        self._thread = threading.Thread(target=self._run_accept_loop, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()

    def _run_accept_loop(self):
        with contextlib.suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                index, self.connection_count = self.connection_count, self.connection_count + 1
                threading.Thread(target=self._serve, args=(sock, index), daemon=True).start()

    def _serve(self, sock, index):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with contextlib.suppress(OSError, EOFError):
            if self._tls_context:
                sock = self._tls_context.wrap_socket(sock, server_side=True)
            with contextlib.closing(RawConnection(sock, index)) as connection:
                self._handle(connection)
        with self._lock:
            self.closed_count += 1


def respond_always(response, requests=None):
    """Return a handler that writes `response` to every request, which it appends to `requests`."""

    def handle(connection):
        while True:
            request = connection.read_request()
            if requests is not None:
                requests.append(request)
            connection.write(response)

    return handle
