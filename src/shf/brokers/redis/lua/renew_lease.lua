#!lua flags=allow-oom
-- Renew this consumer's lease. Entries have no individual leases: claiming a trimmed entry again would drop it.
-- Arguments: lease in ms. Returns: the ack floor, and the number of entries that it owns in each stream.
local lease_ms, now_ms = ARGV[3], get_time_ms()
local pending_counts = {0, 0}
for stream_kind = 0, 1 do
  for _, owner in ipairs(call('XPENDING', STREAMS[stream_kind], group)[4] or {}) do
    if owner[1] == consumer then pending_counts[stream_kind + 1] = tonumber(owner[2]) end
  end
end
call('ZADD', leases, now_ms + lease_ms, consumer)
call('ZREMRANGEBYSCORE', leases, '-inf', now_ms)
return {get_ack_floor(), pending_counts}
