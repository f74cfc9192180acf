#!lua flags=allow-oom
-- Do nothing. Without the flag no-writes, a server refuses it whenever it would refuse the daemon's scripts.
return true
