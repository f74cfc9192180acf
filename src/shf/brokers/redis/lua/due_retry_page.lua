#!lua flags=no-writes
-- Read one page of the retries in the redelivery stream, except those that have a saved attempt.
-- Arguments: range start, end ID (empty for the current last ID).
-- Returns: the entries, the last ID that was read or nil, the end ID.
local MAX_ENTRY_COUNT = 500
local entries, end_id = read_page(redelivery_stream, ARGV[3], ARGV[4], MAX_ENTRY_COUNT)
local page = {}
for _, entry in ipairs(entries) do
  local field = get_attempt_field(redelivery_stream, entry[1])
  if entry[2][1] == 'retry' and call('HEXISTS', saved_attempts, field) == 0 then table.insert(page, entry) end
end
return {page, #entries > 0 and entries[#entries][1], end_id}
