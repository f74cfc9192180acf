#!lua flags=allow-oom
-- Ack entries.
-- Arguments: stream kind, entry IDs. Returns: the ack floor.
local MAX_UNPACK_COUNT = 1000 -- `unpack` is limited by the size of Lua's stack
for i = 4, #ARGV, MAX_UNPACK_COUNT do
  ack_entries(STREAMS[tonumber(ARGV[3])], unpack(ARGV, i, math.min(i + MAX_UNPACK_COUNT - 1, #ARGV)))
end
return get_ack_floor()
