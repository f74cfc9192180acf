"""Stores a record of each attempt in the broker, and looks records up."""
