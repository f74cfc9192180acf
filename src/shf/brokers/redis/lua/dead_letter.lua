#!lua
-- Store a dead letter and ack its entry. Idempotent: it does nothing if the entry is not pending.
-- Arguments: stream kind, entry ID, record. Returns: the ack floor.
local stream, id, record = STREAMS[tonumber(ARGV[3])], ARGV[4], ARGV[5]
if get_owner(stream, id) then
  call('XADD', dead_letter_stream, '*', 'record', record)
  ack_entries(stream, id)
end
return get_ack_floor()
