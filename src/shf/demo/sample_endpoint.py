"""The demo's HTTP endpoint: an order service with transient and permanent failures."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

SHUTDOWN_POLL_INTERVAL = 0.05


class SampleEndpoint:
    def __init__(self, print_line: Callable[[str], None]) -> None:
        self._print_line = print_line
        self.supported_currencies = {"EUR"}

    def handle_order(self, body: bytes, attempt: int) -> tuple[int, str]:
        """Return the status and the body of the response."""
        try:
            order = json.loads(body)
            order_number, currency = int(order["number"]), order["currency"]
        except ValueError, KeyError, TypeError:
            return 422, 'expected an order such as {"number": 1, "currency": "EUR"}'
        if currency not in self.supported_currencies:
            status, response_text = 422, f"unknown currency {currency!a}"
        elif order_number % 10 == 3 and attempt < 3:
            status, response_text = 500, "the database is busy"
        else:
            status, response_text = 200, "accepted"
        self._print_line(f"endpoint: order {order_number}, attempt {attempt}: {status} {response_text}")
        return status, response_text

    @contextmanager
    def run_server(self) -> Iterator[str]:
        """Serve in a thread for the duration of the block, and yield the URL."""
        handle_order = self.handle_order

        class RequestHandler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                status, response_text = handle_order(body, int(self.headers.get("Shf-Attempt", 1)))
                self.send_response(status)
                self.end_headers()
                self.wfile.write(response_text.encode())

            def log_message(self, *_arguments: object) -> None:
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), RequestHandler) as server:
            threading.Thread(target=server.serve_forever, args=(SHUTDOWN_POLL_INTERVAL,), daemon=True).start()
            try:
                yield f"http://127.0.0.1:{server.server_port}/orders"
            finally:
                server.shutdown()
