#!lua flags=allow-oom
-- Free the names of requests.
-- Arguments: request IDs.
local request_ids_by_name, request_names_by_id = KEYS[10], KEYS[11]
for i = 3, #ARGV do
  local name = call('HGET', request_names_by_id, ARGV[i])
  if name then
    call('HDEL', request_ids_by_name, name)
    call('HDEL', request_names_by_id, ARGV[i])
  end
end
