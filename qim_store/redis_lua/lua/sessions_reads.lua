#!lua flags=no-writes,no-cluster
-- Arguments: for each read position a shard's unit, and the conversation and packed user.
-- Returns: the positions.
--#include basics
--#include guard

local positions = {}
while more() do
  local shard, name = root .. take() .. '/', take()
  local key = shard .. 'reads/' .. sub(name, 1, 8) .. sub(name, 25)
  positions[#positions + 1] = tonumber(call('HGET', key, sub(name, 9, 24)) or 0)
end
return answer(positions)
