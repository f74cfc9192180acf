"""The request queue: each message describes a complete HTTP request."""
