-- The list of streams that may contain acked entries. It is a string, because ACL rules need not allow set commands.
-- Each name in it is followed by the byte 0x1f.

local registry_key, operation, argument = KEYS[1], ARGV[1], ARGV[2]

-- `argument` is the database, or empty for the connection's database.
if operation == 'list' then
  if argument ~= '' then redis.call('SELECT', argument) end
  return redis.call('GET', registry_key) or ''
end

local names = redis.call('GET', registry_key) or ''
local name = argument .. '\31'
local index = ('\31' .. names):find('\31' .. name, 1, true)
local oldest_names = ''
if operation == 'add' and not index then
  -- Rotates the two oldest names to the end. The caller removes those of deleted streams, which bounds the list.
  oldest_names = names:match('^[^\31]*\31[^\31]*\31') or names
  names = names:sub(#oldest_names + 1) .. oldest_names .. name
elseif operation == 'remove' and index then
  names = names:sub(1, index - 1) .. names:sub(index + #name)
else
  return ''
end
-- As the script's first write, this permits the SET on a server at `maxmemory`. The SET clears the expiry.
redis.call('PEXPIRE', registry_key, 2 ^ 31 - 1)
redis.call('SET', registry_key, names)
return oldest_names
