-- Detecting entries that another client deleted before a group read them. It requires the counters of Redis 7.

local UNKNOWN_COUNT = -1

-- Returns how many unread entries were deleted since the group's checkpoint, and advances the checkpoint.
-- If `is_new` is set, the group was just created and has no checkpoint.
local function count_lost_entries(group_info, mark, is_new)
  local info = to_map(redis.call('XINFO', 'STREAM', stream))
  local last_id = group_info['last-delivered-id']
  local added_count, max_deleted_id = info['entries-added'], info['max-deleted-entry-id']
  if not added_count then return 0 end

  -- Removals by other clients bound the result, since `entries-read` can be too low after a failover.
  local removed_count = added_count - info.length - get_trimmed_count(mark)
  local checkpoint = is_new and {} or load_json(checkpoint_key)
  if checkpoint.removed_count == removed_count then return 0 end
  local newly_removed_count = removed_count - (checkpoint.removed_count or 0)

  local unread_count = info.length
  if unread_count > 0 and not is_before(last_id, info['first-entry'][1]) then
    local needs_count = is_before(last_id, max_deleted_id) or not group_info['entries-read']
    unread_count = needs_count and count_entries_after(stream, last_id)
  end
  local read_count = checkpoint.last_id == last_id and checkpoint.read_count or group_info['entries-read']

  local lost_count = 0
  if newly_removed_count > 0 and unread_count and read_count then
    lost_count = math.max(0, math.min(added_count - read_count - unread_count, newly_removed_count))
  elseif checkpoint.max_deleted_id and checkpoint.max_deleted_id ~= max_deleted_id then
    lost_count = is_before(last_id, max_deleted_id) and UNKNOWN_COUNT or 0
  end

  read_count = unread_count and added_count - unread_count
  store_json(checkpoint_key, {
    last_id = last_id, read_count = read_count, removed_count = removed_count, max_deleted_id = max_deleted_id,
  }, 7 * DAY)
  -- Some servers never correct `entries-read` for entries that the group skipped.
  if read_count and (is_new or lost_count > 0) then
    redis.pcall('XGROUP', 'SETID', stream, group_info.name, last_id, 'ENTRIESREAD', string.format('%.0f', read_count))
  end
  return lost_count
end

