#!lua
-- Replace a retry with a dead letter, unless it has moved or a live process owns it.
-- Arguments: record; the idempotency key of a scheduled retry, or else an entry ID and its stream kind.
-- Returns: 1 if it did.
local record, id, stream = ARGV[3], ARGV[4], STREAMS[tonumber(ARGV[5] or -1)]
if stream then
  local owner = get_owner(stream, id)
  if owner and tonumber(call('ZSCORE', leases, owner) or 0) > get_time_ms() then return 0 end
  -- An acked entry stays in the source stream.
  if #call('XRANGE', stream, id, id) == 0 or (stream == source_stream and not owner) then return 0 end
elseif call('HEXISTS', retry_records, id) == 0 then
  return 0
end
call('XADD', dead_letter_stream, '*', 'record', record)
if stream then ack_entries(stream, id) else delete_retry(id) end
return 1
