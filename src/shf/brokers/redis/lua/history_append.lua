#!lua
-- Append blocks to the history, and delete those that are too old or exceed its size.
-- Arguments: ms to keep a block, maximum bytes; then a bucket and a block for each.
local history, index, totals = KEYS[10], KEYS[11], KEYS[12]
local keep_ms, max_bytes = tonumber(ARGV[3]), tonumber(ARGV[4])
-- The memory of an entry's ID, of its member of the index, and of their containers.
local ENTRY_OVERHEAD_BYTES = 160
local byte_count = tonumber(call('HGET', totals, 'bytes') or 0)
if call('EXISTS', history) == 0 then byte_count = 0 end
for i = 5, #ARGV, 2 do
  call('ZADD', index, 0, ARGV[i] .. ' ' .. call('XADD', history, '*', ARGV[i], ARGV[i + 1]))
  byte_count = byte_count + #ARGV[i + 1] + ENTRY_OVERHEAD_BYTES
end

local min_ms = get_time_ms() - keep_ms
for _ = 1, PAGE_SIZE do
  local entry = call('XRANGE', history, '-', '+', 'COUNT', 1)[1]
  if not entry or (byte_count <= max_bytes and tonumber(entry[1]:match('^%d+')) >= min_ms) then break end
  call('ZREM', index, entry[2][1] .. ' ' .. entry[1])
  call('XDEL', history, entry[1])
  byte_count = byte_count - #entry[2][2] - ENTRY_OVERHEAD_BYTES
end
call('HSET', totals, 'bytes', ('%d'):format(byte_count))
-- So that nothing is left of a history that is turned off.
for _, key in ipairs({history, index, totals}) do call('PEXPIRE', key, ARGV[3]) end
