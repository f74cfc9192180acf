#!lua flags=allow-oom
-- Release one page of other consumers' entries, so that fetch.lua returns them in order, before new entries.
-- Returns: the number of trimmed entries, and 1 if it must be called again.
if call('HGET', state, LEADER_FIELD) ~= consumer then return redis.error_reply(NOT_LEADER_ERROR) end
local pending_count = 0
for stream_kind = 0, 1 do
  local stream = STREAMS[stream_kind]
  for _, fields in ipairs(call('XINFO', 'CONSUMERS', stream, group)) do
    local owner = to_map(fields)
    if owner.pending > 0 and owner.name ~= consumer and owner.name ~= UNASSIGNED_CONSUMER then
      release_entries(stream, list_pending(stream, owner.name, '-'))
      return {trimmed_count, 1}
    end
    pending_count = pending_count + owner.pending
  end
end
-- Earlier versions of shf ack an entry without deleting its saved attempt.
if pending_count == 0 then call('UNLINK', saved_attempts) end
return {trimmed_count, 0}
