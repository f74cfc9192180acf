#!lua flags=no-writes
-- Read one page of the pending entries that have a saved attempt.
-- Arguments: HSCAN cursor. Returns: {{stream kind, ID, fields, saved attempt}, ...}, the next cursor.
local SCAN_COUNT = 32
local cursor, saved = unpack(call('HSCAN', saved_attempts, ARGV[3], 'COUNT', SCAN_COUNT))
local page = {}
for i = 1, #saved, 2 do
  local prefix, id = saved[i]:match('^(.-:)(.*)')
  local stream_kind = prefix == REDELIVERY_PREFIX and 1 or 0
  local entry = get_owner(STREAMS[stream_kind], id) and call('XRANGE', STREAMS[stream_kind], id, id)[1]
  if entry then table.insert(page, {stream_kind, id, entry[2], saved[i + 1]}) end
end
return {page, cursor}
