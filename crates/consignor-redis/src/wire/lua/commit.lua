-- Stores records if the commit marker has the expected count, and increments it.

local marker_key, expected_count, next_count, marker_ttl = KEYS[1], ARGV[1], ARGV[2], ARGV[3]

if redis.call('GET', marker_key) ~= expected_count then
  return redis.error_reply('STALEMARKER the commit was aborted, because the server no longer has its marker')
end
return store_records(2, 4, function() redis.call('SET', marker_key, next_count, 'PX', marker_ttl) end) or 1
