-- Ensures that the stream and the group exist. A new group starts at `$`, or at a time in milliseconds.
-- A consumer that rejoins also passes the previous owner mark, and the id up to which the group had acked.
--
-- Returns the owner mark, the id before which the group has acked everything, whether the group needs the lock,
-- the cause of any gap before the group's next entry (`late`, `recreated` or `deleted`), and that gap's entry count.

local lock_key, keyed_streams_key = KEYS[7], KEYS[8]
local group, start, new_mark = ARGV[2], ARGV[3], ARGV[4]
local may_create_group, may_create_stream = ARGV[5] == '1', ARGV[6] == '1'
local is_keyed, is_ordered = ARGV[7] == '1', ARGV[8] == '1'
local previous_mark, acked_id = ARGV[9], ARGV[10]

local function get_last_id_before_start()
  if start == '$' or start == '0' then return start end
  -- A group that started in the future would skip the entries that are published until then.
  local server_time = redis.call('TIME')
  if tonumber(start) > server_time[1] * 1000 + server_time[2] / 1000 then return '$' end
  return string.format('%.0f-18446744073709551615', start - 1)
end

-- Returns how many entries a new group would have read if they had not been removed.
local function create_group(mark)
  local last_id = get_last_id_before_start()
  redis.call('XGROUP', 'CREATE', stream, group, last_id)
  if last_id == '$' then return 0 end

  local info = to_map(redis.call('XINFO', 'STREAM', stream))
  local removed_count = info['entries-added'] and info['entries-added'] - info.length or get_trimmed_count(mark)
  local is_emptied = info.length == 0 and is_before(last_id == '0' and '0-0' or last_id, info['last-generated-id'])
  if last_id == '0' and removed_count > 0 then return removed_count end
  if is_emptied then return UNKNOWN_COUNT end
  return removed_count > 0 and info.length > 0 and is_before(last_id, info['first-entry'][1]) and UNKNOWN_COUNT or 0
end

-- Returns whether entries may have been deleted before the group acked them.
local function recreate_group(mark)
  local first_id = get_first_id(stream)
  local has_history = first_id and not is_before(get_next_id(acked_id), first_id)
  if mark == previous_mark then
    redis.call('XGROUP', 'CREATE', stream, group, acked_id)
    local was_protected = redis.call('EXISTS', pause_key) == 1 or (load_json(state_key).groups or {})[group]
    return not (has_history or was_protected)
  end
  -- The stream may be new. Its other groups and their retention state may be missing too, as after FLUSHALL.
  redis.call('XGROUP', 'CREATE', stream, group, '0')
  if mark then pause_trimming() end
  return mark ~= nil or previous_mark ~= '' or not has_history
end

local function register_group(groups, mark)
  local state = load_state(groups, mark)
  record_heartbeat(state, group)
  store_state(state)
end

local key_type = get_key_type(stream)
if key_type ~= 'none' and key_type ~= 'stream' then return create_type_error('UNDECLARED', stream, key_type) end
if key_type == 'none' then
  if not may_create_stream then
    return redis.error_reply('UNDECLARED the stream `' .. stream .. '` does not exist')
  end
  allow_writes_when_full(stream)
  create_stream(stream, new_mark)
end

local groups, mark = get_groups(stream)
local is_new = not groups[group]
local gap_kind, gap_count = 'deleted', 0
if is_new and not may_create_group then
  return redis.error_reply('UNDECLARED the group `' .. group .. '` of stream `' .. stream .. '` does not exist')
end
allow_writes_when_full(stream)
if is_new then
  if acked_id then
    gap_kind, gap_count = 'recreated', recreate_group(mark) and UNKNOWN_COUNT or 0
  else
    gap_kind, gap_count = 'late', create_group(mark)
  end
  groups = get_groups(stream)
end
if is_keyed and may_create_group then redis.pcall('SADD', keyed_streams_key, stream) end

-- A user without permission to write these keys can still consume.
local is_counted, lost_count = pcall(count_lost_entries, groups[group], mark, is_new)
if is_counted and not is_new then gap_count = lost_count end
if mark then pcall(register_group, groups, mark) end

local needs_lock = is_ordered
  and (redis.call('SISMEMBER', keyed_streams_key, stream) == 1 or redis.call('EXISTS', lock_key) == 1)
return {mark or '', get_unacked_id(groups[group]), needs_lock and 1 or 0, gap_kind, gap_count}
