"""Lists, runs and dead-letters the messages that wait for a retry, for the CLI and the admin API."""
