#!lua flags=no-writes
-- Read one page of dead letters, limited by count and bytes.
-- Arguments: range start, end ID (empty for the current last ID). Returns: the entries, the end ID.
local MAX_ENTRY_COUNT = 500
return {read_page(dead_letter_stream, ARGV[3], ARGV[4], MAX_ENTRY_COUNT)}
