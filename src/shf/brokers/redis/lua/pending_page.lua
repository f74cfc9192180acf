#!lua flags=no-writes
-- List one page of the entries that this consumer owns.
-- Arguments: stream kind, range start. Returns: the IDs, and the next range start if there may be more.
local ids = list_pending(STREAMS[tonumber(ARGV[3])], consumer, ARGV[4])
return {ids, #ids == PAGE_SIZE and '(' .. ids[#ids]}
