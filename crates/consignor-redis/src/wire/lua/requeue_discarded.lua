-- Requeues the entries of a read whose reply the consumer has discarded. ARGV[5] is the number of entry ids that follow
-- it, which the consumer keeps. Returns how many of the requeued entries were deleted from the stream.

local kept_ids = {}
for i = 6, #ARGV do kept_ids[ARGV[i]] = true end
allow_writes_when_full(stream)
return requeue_entries(kept_ids)
