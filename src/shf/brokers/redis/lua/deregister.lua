#!lua flags=allow-oom
-- Release one page of this consumer's entries. Once it owns none, delete the consumer and its lease.
-- Returns: the number of trimmed entries, and 1 if it must be called again.
for stream_kind = 0, 1 do
  local stream = STREAMS[stream_kind]
  local ids = list_pending(stream, consumer, '-')
  release_entries(stream, ids)
  if #ids == PAGE_SIZE then return {trimmed_count, 1} end
  call('XGROUP', 'DELCONSUMER', stream, group, consumer)
end
call('ZREM', leases, consumer)
return {trimmed_count, 0}
