#!lua flags=allow-oom
-- Record that a paused process uses the group. It has no lease, because a lease would prevent a seek.
-- Arguments: the number of ms for which the mark is valid.
local expires_at_ms = math.max(get_time_ms() + ARGV[3], tonumber(call('HGET', state, PAUSE_EXPIRY_FIELD) or 0))
call('HSET', state, PAUSE_EXPIRY_FIELD, ('%d'):format(expires_at_ms))
