-- Ensures that a stream exists, and marks it as keyed if its topic has a key.

local stream, keyed_streams_key = KEYS[1], KEYS[2]
local may_create, is_keyed, new_mark = ARGV[1] == '1', ARGV[2] == '1', ARGV[3]

local key_type = get_key_type(stream)
if key_type ~= 'none' and key_type ~= 'stream' then return create_type_error('UNDECLARED', stream, key_type) end
if key_type == 'none' and not may_create then
  return redis.error_reply('UNDECLARED the stream `' .. stream .. '` does not exist')
end
if not may_create then return 1 end

-- A service must be able to start, and drain a server that is at `maxmemory`.
allow_writes_when_full(stream)
if key_type == 'none' then create_stream(stream, new_mark) end
-- If an ACL rule denies this, subscribers detect keys from the first entry that has one.
if is_keyed then redis.pcall('SADD', keyed_streams_key, stream) end
return 1
