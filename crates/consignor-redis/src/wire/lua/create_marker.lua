-- Creates a publisher's commit marker, also at `maxmemory`. The commit itself is subject to that limit.

allow_writes_when_full(KEYS[1])
return redis.call('SET', KEYS[1], 0, 'PX', ARGV[1])
