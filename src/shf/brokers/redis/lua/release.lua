#!lua flags=allow-oom
-- Release those of the given entries that this consumer owns.
-- Arguments: stream kind, up to PAGE_SIZE entry IDs. Returns: the number of trimmed entries.
local stream, owned_ids = STREAMS[tonumber(ARGV[3])], {}
for i = 4, #ARGV do
  if get_owner(stream, ARGV[i]) == consumer then owned_ids[#owned_ids + 1] = ARGV[i] end
end
release_entries(stream, owned_ids)
return trimmed_count
