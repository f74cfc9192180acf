"""Builds an HTTP request from a message, sends it, and returns a `DeliveryResult`."""
