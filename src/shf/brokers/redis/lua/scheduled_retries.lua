#!lua flags=no-writes
-- Arguments: idempotency keys. Returns: {record or nil, due time in ms} for each, until MAX_PAGE_BYTES.
local page, byte_count = {}, 0
for i = 3, #ARGV do
  local record = call('HGET', retry_records, ARGV[i])
  table.insert(page, {record, call('ZSCORE', retry_schedule, ARGV[i])})
  byte_count = byte_count + (record and #record or 0)
  if byte_count >= MAX_PAGE_BYTES then break end
end
return page
