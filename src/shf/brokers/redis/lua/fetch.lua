#!lua flags=allow-oom
-- Fetch from both streams: first the entries of consumers without a lease, then new entries.
-- Arguments: maximum count, maximum bytes, lease in ms, the stream kind to read first, 1 to require leadership.
-- Returns: for each stream, {entries, {ID, saved attempt, ...}, cursor}; the ms until the next fetch is due
-- even without new entries, or -1 if none is; the number of trimmed entries.
local remaining_count, remaining_bytes = tonumber(ARGV[3]), tonumber(ARGV[4])
local lease_ms, first_stream_kind, requires_leadership = tonumber(ARGV[5]), tonumber(ARGV[6]), ARGV[7] == '1'
local now_ms = get_time_ms()
-- An entry's size is unknown until it is read, so this limits how far one read can exceed the maximum bytes.
local MAX_READ_COUNT = 32
-- How often to check whether another consumer has released its entries, or its lease has expired.
local TAKEOVER_POLL_INTERVAL_MS = 1000
local poll_delay_ms = math.huge

-- A former leader that resumes after a freeze must not claim the entries of the new leader.
if requires_leadership and call('HGET', state, LEADER_FIELD) ~= consumer then
  return redis.error_reply(NOT_LEADER_ERROR)
end

local group_info = find_group(source_stream)
if not group_info then return redis.error_reply('NOGROUP the consumer group ' .. group .. ' was deleted') end
local cursor = group_info['last-delivered-id']
local entries_read, starts_after_end = get_entries_read(cursor)
if not entries_read then
  return redis.error_reply('ERR another client moved the consumer group ' .. group .. ' to ' .. cursor)
end
local initial_entries_read = entries_read

local function has_capacity() return remaining_count > 0 and remaining_bytes > 0 end

local function append_entry(batch, entry)
  batch.entries[#batch.entries + 1] = entry
  remaining_count, remaining_bytes = remaining_count - 1, remaining_bytes - count_bytes(entry[2])
end

local function claim_entries(batch, owner_name)
  local initial_trimmed_count = trimmed_count
  for _, pending in ipairs(call('XPENDING', batch.stream, group, '-', '+', remaining_count, owner_name)) do
    if not has_capacity() then return end
    local id = pending[1]
    local field = get_attempt_field(batch.stream, id)
    local entry = call('XCLAIM', batch.stream, group, consumer, 0, id, 'RETRYCOUNT', 1)[1]
    if entry then
      append_entry(batch, entry)
      local saved_attempt = call('HGET', saved_attempts, field)
      if saved_attempt then
        table.insert(batch.saved_attempts, id)
        table.insert(batch.saved_attempts, saved_attempt)
      end
    else
      record_trimmed(1)
      call('HDEL', saved_attempts, field)
    end
  end
  -- Newer entries must not use the capacity that trimmed entries left, because the owner may have more.
  if trimmed_count > initial_trimmed_count then remaining_count = 0 end
end

-- Claim the entries of consumers without a lease, and delete those consumers once they own none.
local function take_over_entries(batch)
  for _, fields in ipairs(call('XINFO', 'CONSUMERS', batch.stream, group)) do
    local owner = to_map(fields)
    if owner.name ~= consumer then
      if tonumber(call('ZSCORE', leases, owner.name) or 0) > now_ms then
        if owner.pending > 0 then poll_delay_ms = math.min(poll_delay_ms, TAKEOVER_POLL_INTERVAL_MS) end
      elseif owner.pending == 0 then
        call('XGROUP', 'DELCONSUMER', batch.stream, group, owner.name)
      else
        if has_capacity() then claim_entries(batch, owner.name) end
        poll_delay_ms = 0
      end
    end
  end
end

-- Return the number of entries read, the last one's ID, and whether the end of the stream was reached.
local function read_new_entries(batch)
  local entry_count, last_id, read_count = 0, nil, 1
  while has_capacity() do
    read_count = math.min(read_count, remaining_count)
    local response = call('XREADGROUP', 'GROUP', group, consumer, 'COUNT', read_count, 'STREAMS', batch.stream, '>')
    local entries, previous_remaining_bytes = response and response[1][2] or {}, remaining_bytes
    for _, entry in ipairs(entries) do
      if remaining_bytes > 0 then append_entry(batch, entry) else release_entries(batch.stream, {entry[1]}) end
      last_id = entry[1]
    end
    entry_count = entry_count + #entries
    if #entries < read_count then return entry_count, last_id, true end
    -- Estimate how many more entries fit from the average size of these.
    local estimated_count = remaining_bytes * read_count / (previous_remaining_bytes - remaining_bytes + 1)
    read_count = math.max(1, math.min(MAX_READ_COUNT, math.floor(estimated_count)))
  end
  return entry_count, last_id, false
end

local function read_source_stream(batch)
  local stream_info = get_stream_info(source_stream)
  -- The unread count is known only while the cursor is before the first entry or at the end.
  local function detect_trimmed_entries(unread_count)
    local missing_count = stream_info['entries-added'] - unread_count - entries_read
    if missing_count > 0 and not starts_after_end then record_trimmed(missing_count) end
    entries_read = entries_read + missing_count
  end
  local first_entry = stream_info['first-entry']
  if first_entry and is_id_before(cursor, first_entry[1]) then detect_trimmed_entries(stream_info.length) end
  local entry_count, last_id, is_at_end = read_new_entries(batch)
  entries_read, cursor = entries_read + entry_count, last_id or cursor
  if is_at_end then detect_trimmed_entries(0) end
  if starts_after_end and last_id and is_at_end then call('HSET', state, STARTS_AFTER_END_FIELD, 0) end
  if last_id or entries_read ~= initial_entries_read then
    call('HSET', state, CURSOR_FIELD, cursor, ENTRIES_READ_FIELD, entries_read)
  end
  batch.cursor = cursor
end

-- Move due retries to the redelivery stream, then read it.
local function read_redelivery_stream(batch)
  local byte_count = 0
  local due_keys = call('ZRANGE', retry_schedule, '-inf', now_ms, 'BYSCORE', 'LIMIT', 0, remaining_count)
  for _, idempotency_key in ipairs(due_keys) do
    if byte_count >= remaining_bytes then break end
    local record = make_retry_due(idempotency_key)
    if record then byte_count = byte_count + #record else record_trimmed(1) end
  end
  read_new_entries(batch)
  batch.cursor = find_group(redelivery_stream)['last-delivered-id']
end

local batches = {
  [0] = {stream = source_stream, read = read_source_stream, entries = {}, saved_attempts = {}},
  {stream = redelivery_stream, read = read_redelivery_stream, entries = {}, saved_attempts = {}},
}
for _, batch in ipairs({batches[first_stream_kind], batches[1 - first_stream_kind]}) do
  take_over_entries(batch)
  batch.read(batch)
end
if #batches[0].entries + #batches[1].entries > 0 then call('ZADD', leases, now_ms + lease_ms, consumer) end

local next_due_ms = call('ZRANGE', retry_schedule, 0, 0, 'WITHSCORES')[2]
if next_due_ms then poll_delay_ms = math.min(poll_delay_ms, math.max(0, next_due_ms - now_ms)) end
if not has_capacity() then poll_delay_ms = 0 end
if poll_delay_ms == math.huge then poll_delay_ms = -1 end

local function to_result(batch) return {batch.entries, batch.saved_attempts, batch.cursor} end
return {to_result(batches[0]), to_result(batches[1]), poll_delay_ms, trimmed_count}
