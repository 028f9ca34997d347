-- Returns whether a commit has applied. If it has not arrived yet, it is fenced permanently. Idempotent.

local marker_key, expected_count, next_count, marker_ttl = KEYS[1], ARGV[1], ARGV[2], ARGV[3]

-- As the script's first write, this also permits the SET below on a server at `maxmemory`.
redis.call('PEXPIRE', marker_key, marker_ttl)
local value = redis.call('GET', marker_key)
if value == next_count then return 'committed' end
if value ~= expected_count and value ~= 'aborted' then return 'unknown' end
redis.call('SET', marker_key, 'aborted', 'PX', marker_ttl)
return 'aborted'
