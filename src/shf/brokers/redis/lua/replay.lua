#!lua flags=allow-oom
-- Move a dead letter to the redelivery stream, if it still exists.
-- Arguments: dead letter ID, idempotency key, record of the replay.
local id, idempotency_key, record = ARGV[3], ARGV[4], ARGV[5]
if #call('XRANGE', dead_letter_stream, id, id) > 0 then
  call('XADD', redelivery_stream, '*', 'replay', idempotency_key, 'record', record)
  call('XDEL', dead_letter_stream, id)
end
