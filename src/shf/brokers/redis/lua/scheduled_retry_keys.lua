#!lua flags=no-writes
-- Read one page of the schedule's keys, by publish time, which a further failure does not change.
-- Arguments: the lowest publish time, as for ZRANGE. Returns: the keys, and the last one's publish time.
local page = call('ZRANGE', retry_publish_times, ARGV[3], '+inf', 'BYSCORE', 'LIMIT', 0, PAGE_SIZE, 'WITHSCORES')
if #page == 0 then return {{}, ''} end
-- The next page starts after that time, so this one includes all of its keys.
return {call('ZRANGE', retry_publish_times, ARGV[3], page[#page], 'BYSCORE'), page[#page]}
