"""Coordination between the processes of one subscription: shared rate limit, Retry-After and standby."""
