#!lua flags=no-cluster
-- Add conversations to users' sets, and raise read positions and a checkpoint.
-- Arguments: any number of steps, each a shard's unit, a kind and two more:
--   unit, 'join', conversation, packed users
--   unit, 'read', conversation and packed user, seq
--   unit, 'checkpoint', '', offset
-- A conversation starts with its tenant.
--#include sessions

local joins, raised = {}, {}
while more() do
  local shard, kind, name, value = root .. take() .. '/', take(), take(), take()
  if kind == 'join' then
    add_joins(joins, shard, name, value)
  elseif kind == 'read' then
    local key, field = read_position_at(shard, name, sub(name, 25))
    raised[#raised + 1] = {key, field, value}
  else
    raised[#raised + 1] = {shard .. 'projection', 'checkpoint', value}
  end
end

begin_writes()
store_joins(joins) -- before the checkpoint, which must not pass a join that has failed
for _, own in ipairs(raised) do raise(unpack(own)) end
return answer_written({})
