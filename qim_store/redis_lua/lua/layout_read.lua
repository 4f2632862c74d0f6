#!lua flags=no-writes,no-cluster
-- What this instance says about the store that it belongs to.
-- Returns: the layout, the instance's id, the run_id last admitted, the floor, the highest
-- write counts seen of each instance, whether writes were lost, and the time.
--#include basics

local meta = call('HMGET', META, 'layout', 'instance', 'run_id', 'floor', 'seen', 'lost')
if not meta[1] and call('EXISTS', root .. 'r/facts', root .. 'o/log') > 0 then
  fail('CORRUPT', 'the key ' .. META .. ' is missing')
end
meta[7] = server_ms()
return meta
