#!lua flags=no-cluster,allow-oom
-- Raise the store's format, unless an older process has it open. It runs on the registry's
-- instance alone: every handle needs all the instances, so one is enough to keep older ones out.
-- Arguments: the layout in the new format, the channel of every handle, and the channel of those
-- that know that format.
-- Returns: 1 if the store has the new format, else 0.

local layout, everyone, up_to_date = take(), take(), take()

if call('HGET', META, 'layout') == layout then return answer(1) end
local counts = redis.pcall('PUBSUB', 'NUMSUB', everyone, up_to_date) -- a server may forbid it
if counts.err or counts[2] > counts[4] then return answer(0) end
begin_writes()
-- An older handle may have lost its subscription, and so not be counted. It compares the whole
-- stamp with its token, so its next call fails, and the new layout then refuses its admission.
call('HSET', META, 'layout', layout, 'stamp', '+' .. token)
return answer_written(1)
