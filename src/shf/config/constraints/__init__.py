"""The rules between the keys of a block, and between subscriptions.

They are not pydantic validators, because pydantic skips a model's validators once any field is invalid.
"""
