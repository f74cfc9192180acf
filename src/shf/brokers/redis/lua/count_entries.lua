#!lua flags=no-writes
-- Count one page of a range of the source stream, so that the server is blocked only briefly.
-- Arguments: start ID (exclusive), end ID. Returns: the count, and the next start ID if there may be more.
local MAX_ENTRY_COUNT = 4096
local after_id, end_id = ARGV[3], ARGV[4]
local entry_count, byte_count = 0, 0
while entry_count < MAX_ENTRY_COUNT and byte_count < MAX_PAGE_BYTES do
  local entries = call('XRANGE', source_stream, '(' .. after_id, end_id, 'COUNT', 16)
  if #entries == 0 then return {entry_count, false} end
  for _, entry in ipairs(entries) do byte_count = byte_count + count_bytes(entry[2]) end
  after_id, entry_count = entries[#entries][1], entry_count + #entries
end
return {entry_count, after_id}
