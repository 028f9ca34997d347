-- Deletes all entries that every group has acked, if the stream has an owner mark, and returns their count.
-- ARGV[2] is the stream's database, or empty for the connection's database.

if ARGV[2] ~= '' then redis.call('SELECT', ARGV[2]) end
if get_key_type(stream) ~= 'stream' then return 0 end
local groups, mark = get_groups(stream)
if not mark then return 0 end
local state, is_changed = load_state(groups, mark)
local trimmed_count = trim_acked(groups, state, true)
if trimmed_count > 0 or is_changed then store_state(state) end
return trimmed_count
