-- Prepended to every script. Redis does not roll back a failed script, so each stores before it deletes.
-- A script's own arguments start at ARGV[3]. keys.py defines the order of KEYS.
local source_stream, redelivery_stream, dead_letter_stream, retry_schedule, retry_records, retry_publish_times,
  leases, state, saved_attempts = unpack(KEYS)
local group, consumer = ARGV[1], ARGV[2]
local call = redis.call

-- These values are stored in Redis, and must not change.
-- The consumer that owns released entries. It never has a lease.
local UNASSIGNED_CONSUMER = 'handed-back'
-- Fields of the `state` hash.
local CURSOR_FIELD, ENTRIES_READ_FIELD, STARTS_AFTER_END_FIELD = 'cursor', 'passed', 'early'
local TRIMMED_COUNT_FIELD, LEADER_FIELD, LEADER_EXPIRY_FIELD = 'trimmed', 'turn', 'turn-ends'
local PAUSE_EXPIRY_FIELD = 'paused-until'
-- Prefixes of the fields of `saved_attempts`.
local SOURCE_PREFIX, REDELIVERY_PREFIX = 'stream:', 'again:'

-- A script blocks the server, so it handles at most this many pending entries, or reads about this many bytes.
local PAGE_SIZE, MAX_PAGE_BYTES = 1000, 2 ^ 22
-- By the values of `StreamKind` in codec.py.
local STREAMS = {[0] = source_stream, redelivery_stream}
-- Captures the entry ID in an idempotency key.
local ENTRY_ID_PATTERN = '%-(%d+%-%d+)%-'
local NOT_LEADER_ERROR = 'ERR another process has the leader lease'

-- Convert {name, value, ...} to a table.
local function to_map(list)
  local map = {}
  for i = 1, #list, 2 do map[list[i]] = list[i + 1] end
  return map
end

local function get_time_ms()
  local time = call('TIME')
  return time[1] * 1000 + math.floor(time[2] / 1000)
end

-- Compare two entry IDs as text, because their parts can exceed the precision of Lua's numbers.
local function is_id_before(id, other_id)
  local function pad_id(unpadded_id)
    return (unpadded_id:gsub('%d+', function(part) return ('0'):rep(20 - #part) .. part end))
  end
  return pad_id(id) < pad_id(other_id)
end

local function count_bytes(fields)
  local byte_count = 0
  for i = 1, #fields do byte_count = byte_count + #fields[i] end
  return byte_count
end

local function get_stream_info(stream)
  if call('EXISTS', stream) == 0 then
    return {length = 0, ['entries-added'] = 0, ['last-generated-id'] = '0-0', ['max-deleted-entry-id'] = '0-0'}
  end
  return to_map(call('XINFO', 'STREAM', stream))
end

-- Return the XINFO fields of the subscription's group on `stream`, or nil.
local function find_group(stream)
  if call('EXISTS', stream) == 0 then return end
  for _, fields in ipairs(call('XINFO', 'GROUPS', stream)) do
    local group_info = to_map(fields)
    if group_info.name == group then return group_info end
  end
end

-- Return the number of entries ever added up to `cursor`, or nil if another client moved the group; and
-- whether the group started after the stream's end, so that new entries can still be before its cursor.
-- Redis loses its own count whenever an entry is deleted, or a group starts in the middle of a stream.
local function get_entries_read(cursor)
  local values = call('HMGET', state, CURSOR_FIELD, ENTRIES_READ_FIELD, STARTS_AFTER_END_FIELD)
  if values[1] == cursor then return tonumber(values[2]), values[3] == '1' end
end

local function save_start_position(cursor, entries_read)
  local starts_after_end = is_id_before(get_stream_info(source_stream)['last-generated-id'], cursor)
  call('HSET', state, CURSOR_FIELD, cursor, ENTRIES_READ_FIELD, entries_read,
    STARTS_AFTER_END_FIELD, starts_after_end and 1 or 0)
end

-- Return the consumer that owns the entry, or nil if it is not pending.
local function get_owner(stream, id)
  local pending = call('XPENDING', stream, group, id, id, 1)[1]
  return pending and pending[2]
end

-- Return up to PAGE_SIZE IDs that `owner` owns, from `start` on.
local function list_pending(stream, owner, start)
  local ids = {}
  for i, pending in ipairs(call('XPENDING', stream, group, start, '+', PAGE_SIZE, owner)) do ids[i] = pending[1] end
  return ids
end

-- Return the entry's field in `saved_attempts`. The two streams can contain the same ID.
local function get_attempt_field(stream, id)
  return (stream == redelivery_stream and REDELIVERY_PREFIX or SOURCE_PREFIX) .. id
end

local function ack_entries(stream, ...)
  call('XACK', stream, group, ...)
  if stream == redelivery_stream then call('XDEL', stream, ...) end
  if call('EXISTS', saved_attempts) == 1 then
    for _, id in ipairs({...}) do call('HDEL', saved_attempts, get_attempt_field(stream, id)) end
  end
end

-- The number of entries that this script call found trimmed or deleted.
local trimmed_count = 0
local function record_trimmed(count)
  trimmed_count = trimmed_count + count
  call('HINCRBY', state, TRIMMED_COUNT_FIELD, ('%d'):format(count)) -- Redis 7.2.4 would write 1e+8
end

-- Unassign up to PAGE_SIZE pending entries, so that any process can claim them. XCLAIM drops trimmed entries.
-- The delivery count is reset because earlier versions of shf derive the attempt from it.
local function release_entries(stream, ids)
  if #ids == 0 then return end
  local command = {'XCLAIM', stream, group, UNASSIGNED_CONSUMER, 0, unpack(ids)}
  for _, option in ipairs({'RETRYCOUNT', 0, 'JUSTID'}) do command[#command + 1] = option end
  local dropped_count = #ids - #call(unpack(command))
  if dropped_count == 0 then return end
  record_trimmed(dropped_count)
  for _, id in ipairs(ids) do
    if not get_owner(stream, id) then call('HDEL', saved_attempts, get_attempt_field(stream, id)) end
  end
end

-- Remove a retry from the schedule.
local function delete_retry(idempotency_key)
  call('ZREM', retry_schedule, idempotency_key)
  call('ZREM', retry_publish_times, idempotency_key)
  call('HDEL', retry_records, idempotency_key)
end

-- Move a retry from the schedule to the redelivery stream. Return its record, or false if it has none.
local function make_retry_due(idempotency_key)
  local record = call('HGET', retry_records, idempotency_key)
  if record then call('XADD', redelivery_stream, '*', 'retry', idempotency_key, 'record', record) end
  delete_retry(idempotency_key)
  return record
end

-- Return up to `max_count` entries or about MAX_PAGE_BYTES, and `end_id`, which is the last ID if it was empty.
local function read_page(stream, start, end_id, max_count)
  if end_id == '' then end_id = get_stream_info(stream)['last-generated-id'] end
  local page, byte_count = {}, 0
  while #page < max_count and byte_count < MAX_PAGE_BYTES do
    local entry = call('XRANGE', stream, start, end_id, 'COUNT', 1)[1]
    if not entry then break end
    table.insert(page, entry)
    if entry[1] == end_id then break end
    start, byte_count = '(' .. entry[1], byte_count + count_bytes(entry[2])
  end
  return page, end_id
end

local function get_fingerprint(entry)
  return redis.sha1hex(table.concat(entry[2], ' '))
end

-- Return the last entry up to which all entries are acked, as {ID, fingerprint}, or {} if there is none.
local function get_ack_floor()
  local min_pending_id = call('XPENDING', source_stream, group)[2]
  local upper_bound = min_pending_id and '(' .. min_pending_id or find_group(source_stream)['last-delivered-id']
  local entry = call('XREVRANGE', source_stream, upper_bound, '-', 'COUNT', 1)[1]
  return entry and {entry[1], get_fingerprint(entry)} or {}
end
