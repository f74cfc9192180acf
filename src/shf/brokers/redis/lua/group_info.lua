#!lua flags=no-writes
-- Arguments: optionally, the ID and the fingerprint of an ack floor. Returns: the fields of `GroupInfo`.
local ack_floor_id, ack_floor_fingerprint = ARGV[3], ARGV[4]
local stream_info = get_stream_info(source_stream)
local source_group, redelivery_group = find_group(source_stream), find_group(redelivery_stream)
local cursor = source_group and source_group['last-delivered-id']
local entries_read, starts_after_end = get_entries_read(cursor)
local pending_redelivery_count = redelivery_group and redelivery_group.pending or 0

local is_ack_floor_valid = false
if ack_floor_id then
  local entry = call('XRANGE', source_stream, ack_floor_id, ack_floor_id)[1]
  if entry then
    is_ack_floor_valid = get_fingerprint(entry) == ack_floor_fingerprint
  else
    is_ack_floor_valid = not is_id_before(stream_info['max-deleted-entry-id'], ack_floor_id)
  end
end

return {
  cursor or false,
  not starts_after_end and entries_read or false,
  stream_info['entries-added'],
  stream_info.length,
  stream_info['first-entry'] and stream_info['first-entry'][1] or false,
  stream_info['last-generated-id'],
  call('XLEN', redelivery_stream) - pending_redelivery_count,
  (source_group and source_group.pending or 0) + pending_redelivery_count + call('ZCARD', retry_schedule),
  is_ack_floor_valid,
}
