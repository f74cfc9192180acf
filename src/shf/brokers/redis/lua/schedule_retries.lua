#!lua flags=allow-oom
-- Store retries and ack their entries. Idempotent: it skips entries that this consumer does not own.
-- Arguments, for each entry: stream kind, entry ID, idempotency key, publish time in ms, delay in ms, record.
-- Returns: the ack floor.
local now_ms = get_time_ms()
for i = 3, #ARGV, 6 do
  local stream = STREAMS[tonumber(ARGV[i])]
  local id, idempotency_key, published_ms, delay_ms, record = unpack(ARGV, i + 1, i + 5)
  if get_owner(stream, id) == consumer then
    call('HSET', retry_records, idempotency_key, record)
    call('ZADD', retry_publish_times, published_ms, idempotency_key)
    call('ZADD', retry_schedule, now_ms + delay_ms, idempotency_key)
    ack_entries(stream, id)
  end
end
return get_ack_floor()
