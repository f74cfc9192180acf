#!lua flags=no-writes
-- Read one page of unacked entries: first the pending ones, then the unread ones.
-- Arguments: stream kind, start ID (exclusive), end ID (empty for the current last ID).
-- Returns: {{ID, fields, 1 if pending}, ...}, the next start ID if there may be more, the end ID.
local MAX_ENTRY_COUNT = 500
local stream, after_id, end_id = STREAMS[tonumber(ARGV[3])], ARGV[4], ARGV[5]
if end_id == '' then end_id = get_stream_info(stream)['last-generated-id'] end
local group_info = find_group(stream)
local cursor = group_info and group_info['last-delivered-id'] or '0-0'
local page, byte_count = {}, 0

local function append_entry(entry, is_pending)
  table.insert(page, {entry[1], entry[2], is_pending})
  byte_count = byte_count + count_bytes(entry[2])
end

for _ = 1, MAX_ENTRY_COUNT do
  if byte_count >= MAX_PAGE_BYTES then break end
  local pending = after_id ~= cursor and group_info and call('XPENDING', stream, group, '(' .. after_id, '+', 1)[1]
  if pending then
    after_id = pending[1]
    local entry = call('XRANGE', stream, after_id, after_id)[1]
    if entry then append_entry(entry, 1) end
  else
    -- Skip the acked entries between the last pending entry and the cursor.
    if #page == 0 or page[#page][3] == 1 then after_id = is_id_before(after_id, cursor) and cursor or after_id end
    local entry = call('XRANGE', stream, '(' .. after_id, end_id, 'COUNT', 1)[1]
    if not entry then return {page, false, end_id} end
    after_id = entry[1]
    append_entry(entry, 0)
  end
end
return {page, after_id, end_id}
