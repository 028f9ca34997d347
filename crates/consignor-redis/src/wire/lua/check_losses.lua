-- Returns how many entries were deleted before the group read them, since the last check.

local groups, mark = get_groups(stream)
local group_info = groups[ARGV[2]]
-- Redis 6.2 does not report the lag. Later versions report a lag below the length only if no unread entry is missing.
if not group_info or group_info.lag == nil or (group_info.lag and group_info.lag < redis.call('XLEN', stream)) then
  return 0
end
return count_lost_entries(group_info, mark, false)
