#!lua flags=no-writes
-- Returns: the publish time in ms of the oldest scheduled retry, and the source entry IDs of the first unacked
-- entry and of the first redelivery. Those that do not exist are omitted.
local candidates = {call('ZRANGE', retry_publish_times, 0, 0, 'WITHSCORES')[2]}
local group_info = find_group(source_stream)
if group_info then
  local unread_entry = call('XRANGE', source_stream, '(' .. group_info['last-delivered-id'], '+', 'COUNT', 1)[1]
  candidates[#candidates + 1] = call('XPENDING', source_stream, group)[2] or unread_entry and unread_entry[1]
end
local redelivery_entry = call('XRANGE', redelivery_stream, '-', '+', 'COUNT', 1)[1]
candidates[#candidates + 1] = redelivery_entry and redelivery_entry[2][2]:match(ENTRY_ID_PATTERN)
return candidates
