"""Imports shf once, then forks a process that runs its entry point for each request on stdin.

Imports are most of the CPU time of a short run. Each request and response is a line of JSON.
"""

import atexit
import gc
import json
import os
import pkgutil
import sys
from importlib import import_module
from importlib.metadata import entry_points

import shf
from shf.config import parse_config

_SAMPLE_CONFIG = """forwarder {
  nats.url = "nats://127.0.0.1:1"
  subscriptions = [{ subject = orders, endpoint = "http://127.0.0.1:1/" }]
}"""


def preload_modules():
    for module in pkgutil.walk_packages(shf.__path__, "shf."):
        if module.name != "shf.__main__":
            import_module(module.name)
    parse_config(_SAMPLE_CONFIG)  # This builds the schemas.
    gc.freeze()


def send_response(value):
    os.write(sys.stdout.fileno(), json.dumps(value).encode() + b"\n")


def serve_requests():
    """Return the request in a forked child. The parent exits when stdin closes."""
    with open(os.dup(sys.stdin.fileno())) as requests:
        for request in map(json.loads, requests):
            if "poll" in request:
                pid, status = os.waitpid(request["poll"], os.WNOHANG)
                send_response(os.waitstatus_to_exitcode(status) if pid else None)
            elif os.fork() == 0:
                return request
    os._exit(0)


def set_up_child(request):
    os.setsid()
    send_response(os.getpid())
    for descriptor, (path, mode) in enumerate(zip(request["stream_paths"], "rww", strict=True)):
        with open(path, mode) as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(request["directory"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["arguments"]


def exit_without_finalization(exit_codes):
    """Freeing every inherited module would copy most of the parent's memory."""
    if exit_codes:
        gc.collect()  # This reports coroutines that were never awaited.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_codes[0])


if __name__ == "__main__":
    exit_codes = []
    atexit.register(exit_without_finalization, exit_codes)  # First, so that it runs last.
    (entry_point,) = entry_points(group="console_scripts", name="shf")
    preload_modules()
    set_up_child(serve_requests())
    try:
        sys.exit(entry_point.load()())
    except SystemExit as system_exit:
        exit_codes.append(system_exit.code or 0)
        raise
