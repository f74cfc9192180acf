#!lua
-- Find the request that is queued under a name. If there is none and a payload is given, add it under the name.
-- Arguments: name; optionally the request ID's prefix and checksum, the body field and the payload.
-- Returns: the ID of the request that was queued already, or nil.
local request_ids_by_name, request_names_by_id = KEYS[10], KEYS[11]
local name, id_prefix, checksum, body_field, payload = unpack(ARGV, 3)
local MAX_SCAN_COUNT = 256

-- The index keeps the name of a request that a seek skipped or that was trimmed, so the entry is verified.
local function may_be_queued(request_id)
  if call('HEXISTS', retry_records, request_id) == 1 then return true end
  local id, group_info = request_id:match('^%x+%-(%d+%-%d+)'), find_group(source_stream)
  if not group_info or is_id_before(group_info['last-delivered-id'], id) or get_owner(source_stream, id) then
    return #call('XRANGE', source_stream, id, id) > 0
  end
  -- The redelivery stream has no index. If it is too long to scan, assume that it contains the request.
  local entries = call('XRANGE', redelivery_stream, '-', '+', 'COUNT', MAX_SCAN_COUNT)
  for _, entry in ipairs(entries) do
    if entry[2][2] == request_id then return true end
  end
  return #entries == MAX_SCAN_COUNT
end

local existing_id = call('HGET', request_ids_by_name, name)
if existing_id and may_be_queued(existing_id) then return existing_id end
if payload then
  local request_id = id_prefix .. '-' .. call('XADD', source_stream, '*', body_field, payload) .. '-' .. checksum
  if existing_id then call('HDEL', request_names_by_id, existing_id) end
  call('HSET', request_ids_by_name, name, request_id)
  call('HSET', request_names_by_id, request_id, name)
end
