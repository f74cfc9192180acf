#!lua flags=no-writes
-- Returns: whether the source stream has the subscription's group.
return find_group(source_stream) ~= nil
