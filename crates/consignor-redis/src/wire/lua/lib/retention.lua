-- Trimming the entries that every group has acked. A script's own arguments start at ARGV[2].

local stream, hold_key, pause_key, state_key = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
-- These keys are passed only to the scripts for one group.
local segments_key, checkpoint_key = KEYS[5], KEYS[6]
-- The client's time in milliseconds. ACL rules need not allow TIME.
local now = tonumber(ARGV[1])

local DAY = 86400000
-- How long trimming pauses, so that the running consumers of a deleted group can recreate it.
local PAUSE_DURATION = 60000
-- A group counts as running for this long after a consumer has recorded its `heartbeat`.
local HEARTBEAT_TIMEOUT = 600000

-- Returns an empty table if the key is missing, or another client has overwritten it.
local function load_json(key)
  local is_valid, value = pcall(cjson.decode, redis.call('GET', key))
  return is_valid and type(value) == 'table' and value or {}
end

local function store_json(key, value, ttl)
  allow_writes_when_full(stream)
  redis.call('SET', key, cjson.encode(value), 'PX', string.format('%.0f', ttl))
end

local function pause_trimming()
  allow_writes_when_full(stream)
  redis.call('SET', pause_key, 1, 'PX', PAUSE_DURATION)
end

-- The state of a stream with an owner mark has `trimmed_count`, and `groups` by name. Until its `expiry`, a group
-- retains the entries from its `retained_id` on. Returns the state with exactly the entries of `groups`, and whether it
-- differs from the stored state.
local function load_state(groups, mark)
  local state = load_json(state_key)
  local stored_groups = state.groups or {}
  local is_changed = state.mark ~= mark
  if is_changed then state = {mark = mark, trimmed_count = 0, groups = {}} end
  for name, group_state in pairs(stored_groups) do
    if not groups[name] then
      if group_state.heartbeat and now - group_state.heartbeat < HEARTBEAT_TIMEOUT then pause_trimming() end
      state.groups[name], is_changed = nil, true
    end
  end
  for name in pairs(groups) do
    if not state.groups[name] then state.groups[name], is_changed = {}, true end
  end
  return state, is_changed
end

-- Returns whether `state` changed. The heartbeat is updated rarely, so that an idle group causes few writes.
local function record_heartbeat(state, group)
  local group_state = state.groups[group]
  if group_state.heartbeat and now - group_state.heartbeat < HEARTBEAT_TIMEOUT / 10 then return false end
  group_state.heartbeat = now
  return true
end

local function store_state(state)
  local expiry = now
  for _, retention in pairs(state.groups) do expiry = math.max(expiry, retention.expiry or 0) end
  store_json(state_key, state, expiry - now + DAY)
end

-- Returns how many entries Consignor has trimmed from the stream with this mark.
local function get_trimmed_count(mark)
  local state = load_json(state_key)
  return mark and state.mark == mark and state.trimmed_count or 0
end

-- Returns the id before which the group has acked every entry.
local function get_unacked_id(group_info)
  local unacked_id = get_next_id(group_info['last-delivered-id'])
  if group_info.pending > 0 then
    local pending_id = redis.call('XPENDING', stream, group_info.name, '-', '+', 1)[1][1]
    -- XGROUP SETID can move a group back behind its pending entries.
    if is_before(pending_id, unacked_id) then unacked_id = pending_id end
  end
  return unacked_id
end

-- Deletes the entries that every group has acked and none retains, and returns their count. With `is_evicting`,
-- retention does not apply. A stream without a group is not trimmed.
local function trim_acked(groups, state, is_evicting)
  if not next(groups) or redis.call('EXISTS', pause_key) == 1 then return 0 end
  local min_id = not is_evicting and redis.call('GET', hold_key)
  local function retain_from(id)
    if not min_id or is_before(id, min_id) then min_id = id end
  end
  for name, group_info in pairs(groups) do
    retain_from(get_unacked_id(group_info))
    local retention = state.groups[name]
    if not is_evicting and retention.expiry and retention.expiry > now then retain_from(retention.retained_id) end
  end
  local trimmed_count = redis.call('XTRIM', stream, 'MINID', min_id)
  state.trimmed_count = state.trimmed_count + trimmed_count
  return trimmed_count
end

