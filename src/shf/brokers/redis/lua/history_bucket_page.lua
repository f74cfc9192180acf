#!lua flags=no-writes
-- Read one page of a bucket's blocks.
-- Arguments: bucket, the last entry ID of the previous page or ''. Returns: the blocks, the last entry ID or nil.
local history, index, bucket, last_id = KEYS[10], KEYS[11], ARGV[3], false
local blocks, byte_count = {}, 0
local members = call('ZRANGE', index, '(' .. bucket .. ' ' .. ARGV[4], '(' .. bucket .. '!', 'BYLEX', 'LIMIT', 0, PAGE_SIZE)
for _, member in ipairs(members) do
  last_id = member:sub(#bucket + 2)
  for _, entry in ipairs(call('XRANGE', history, last_id, last_id)) do
    table.insert(blocks, entry[2][2])
    byte_count = byte_count + #entry[2][2]
  end
  if byte_count >= MAX_PAGE_BYTES then break end
end
return {blocks, last_id}
