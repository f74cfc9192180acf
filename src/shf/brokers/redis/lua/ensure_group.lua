#!lua flags=allow-oom
-- Create the two streams and the group on each, where they are missing.
-- Arguments: cursor, number of entries up to it. Returns: whether it created the source stream's group.
local cursor, entries_read = ARGV[3], ARGV[4]
call('XREAD', 'STREAMS', source_stream, redelivery_stream, '$', '$') -- fails early if a permission is missing
if not find_group(redelivery_stream) then call('XGROUP', 'CREATE', redelivery_stream, group, '0', 'MKSTREAM') end

local group_info = find_group(source_stream)
if not group_info then
  call('XGROUP', 'CREATE', source_stream, group, cursor, 'MKSTREAM')
  call('UNLINK', saved_attempts) -- its IDs may belong to an earlier stream
end
-- Another process may have created the group and advanced its cursor meanwhile.
if not group_info or (group_info['last-delivered-id'] == cursor and not get_entries_read(cursor)) then
  save_start_position(cursor, entries_read)
end
return not group_info
