#!lua flags=allow-oom
-- Save attempts for the next leader. Skip entries that this consumer does not own.
-- Arguments, for each entry: stream kind, entry ID, saved attempt.
for i = 3, #ARGV, 3 do
  local stream, id = STREAMS[tonumber(ARGV[i])], ARGV[i + 1]
  if get_owner(stream, id) == consumer then
    call('HSET', saved_attempts, get_attempt_field(stream, id), ARGV[i + 2])
  end
end
