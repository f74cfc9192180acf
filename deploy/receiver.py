"""A sample endpoint that prints each request and responds with 200. Usage: receiver.py HOST PORT"""

import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class PrintingRequestHandler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        print(f"POST {self.path}\n{self.headers}{body!r}\n", flush=True)
        self.send_response_only(200)
        self.end_headers()


if __name__ == "__main__":
    host, port = sys.argv[1:]
    ThreadingHTTPServer((host, int(port)), PrintingRequestHandler).serve_forever()
