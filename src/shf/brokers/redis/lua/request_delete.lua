#!lua flags=allow-oom
-- Mark requests as deleted, free their names and delete their scheduled retries.
-- Arguments: request IDs.
local request_ids_by_name, request_names_by_id, deleted_requests = KEYS[10], KEYS[11], KEYS[12]
for i = 3, #ARGV do
  local request_id = ARGV[i]
  call('ZADD', deleted_requests, request_id:match('^%x+%-(%d+)'), request_id)
  local name = call('HGET', request_names_by_id, request_id)
  if name then call('HDEL', request_ids_by_name, name) end
  call('HDEL', request_names_by_id, request_id)
  delete_retry(request_id)
end
