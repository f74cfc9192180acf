#!lua flags=no-writes
-- Returns: whether a running or paused process uses the group.
local now_ms = get_time_ms()
return call('ZCOUNT', leases, now_ms, '+inf') > 0 or tonumber(call('HGET', state, PAUSE_EXPIRY_FIELD) or 0) > now_ms
