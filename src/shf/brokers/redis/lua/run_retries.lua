#!lua flags=allow-oom
-- End the delay of scheduled retries. The new entries wake the consumers. Arguments: idempotency keys.
for i = 3, #ARGV do make_retry_due(ARGV[i]) end
