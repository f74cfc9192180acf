#!lua flags=allow-oom
-- Acquire, renew or release the leader lease.
-- Arguments: lease in ms (0 releases it), 1 if this consumer may take over an expired lease.
-- Returns: 1 if the lease belongs to this consumer, otherwise 0.
local lease_ms, may_take_over = ARGV[3], ARGV[4] == '1'
local now_ms = get_time_ms()
local leader, expires_at_ms = unpack(call('HMGET', state, LEADER_FIELD, LEADER_EXPIRY_FIELD))
if leader ~= consumer and not (may_take_over and tonumber(expires_at_ms or 0) <= now_ms) then return 0 end
call('HSET', state, LEADER_FIELD, consumer, LEADER_EXPIRY_FIELD, now_ms + lease_ms)
return 1
