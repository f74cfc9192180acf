#!lua flags=allow-oom
-- Move the group's cursor, and delete all pending entries and retries.
-- Arguments: the new cursor, and the number of entries up to it. Without that number, it is a dry run.
-- Returns: how many of the pending entries and retries the stream will deliver again, and how many it will
-- not; or nil if a consumer has a lease.
local UNLIMITED_COUNT = '1000000000' -- text, because Redis 7.2.4 would pass the number on as 1e+9
local cursor, entries_read = ARGV[3], ARGV[4]
if call('ZCOUNT', leases, get_time_ms(), '+inf') > 0 then return false end

local unfinished_ids, due_retry_ids = {}, {}
local function add_retry(idempotency_key)
  local id = idempotency_key:match(ENTRY_ID_PATTERN) -- nil if the key is from a record that was edited
  if id then unfinished_ids[id] = true end
end
if find_group(source_stream) then
  for _, pending in ipairs(call('XPENDING', source_stream, group, '-', '+', UNLIMITED_COUNT)) do
    unfinished_ids[pending[1]] = true
  end
end
for _, idempotency_key in ipairs(call('ZRANGE', retry_schedule, 0, -1)) do add_retry(idempotency_key) end
-- Replays are kept: an operator requested them, and each may be the only copy of its message.
local start = '-'
repeat
  local entries = call('XRANGE', redelivery_stream, start, '+', 'COUNT', 16)
  for _, entry in ipairs(entries) do
    if entry[2][1] == 'retry' then
      add_retry(entry[2][2])
      table.insert(due_retry_ids, entry[1])
    end
    start = '(' .. entry[1]
  end
until #entries == 0

local retained_count, dropped_count = 0, 0
for id in pairs(unfinished_ids) do
  if is_id_before(cursor, id) and #call('XRANGE', source_stream, id, id) > 0 then
    retained_count = retained_count + 1
  else
    dropped_count = dropped_count + 1
  end
end

if entries_read then
  if find_group(source_stream) then
    for _, fields in ipairs(call('XINFO', 'CONSUMERS', source_stream, group)) do
      call('XGROUP', 'DELCONSUMER', source_stream, group, to_map(fields).name)
    end
    call('XGROUP', 'SETID', source_stream, group, cursor)
  else
    call('XGROUP', 'CREATE', source_stream, group, cursor, 'MKSTREAM')
  end
  save_start_position(cursor, entries_read)
  for _, id in ipairs(due_retry_ids) do ack_entries(redelivery_stream, id) end
  call('UNLINK', retry_schedule, retry_records, retry_publish_times, saved_attempts)
end
return {retained_count, dropped_count}
