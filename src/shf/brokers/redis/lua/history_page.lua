#!lua flags=no-writes
-- Read one page of the history. Arguments and results: those of `read_page`, without the stream and count.
return {read_page(KEYS[10], ARGV[3], ARGV[4], PAGE_SIZE)}
