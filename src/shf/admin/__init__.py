"""Health checks, metrics, the API and the web page. Only `server` and its imports are slow to load."""


class ListenError(Exception):
    """The admin server cannot bind its address."""
