#!lua flags=allow-oom
-- Delete the deletion marks of requests that are no longer in the stream.
-- Do nothing while any entry is pending or waits for a redelivery, because it could be one of those requests.
local deleted_requests = KEYS[12]
if not find_group(source_stream) or call('XPENDING', source_stream, group)[1] > 0 then return end
if call('XLEN', redelivery_stream) > 0 or call('EXISTS', retry_records) == 1 then return end
local first_entry = get_stream_info(source_stream)['first-entry']
call('ZREMRANGEBYSCORE', deleted_requests, '-inf', first_entry and '(' .. first_entry[1]:match('^%d+') or '+inf')
