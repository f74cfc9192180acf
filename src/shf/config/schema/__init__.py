"""The config's models: one class for each block, and one field for each key."""
