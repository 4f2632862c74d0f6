#!lua flags=no-cluster,allow-oom
-- Drop messages whose time has passed.
-- Arguments: that time, a limit, then the units to look in.
-- Returns: how many it dropped.
--#include basics
--#include guard
--#include conversation

local through, limit = take(), take_number()

local due = {}
while more() and #due < limit do
  local unit = take()
  local key = root .. unit .. '/expiring'
  for _, item in ipairs(call('ZRANGEBYSCORE', key, 0, through, 'LIMIT', 0, limit - #due)) do
    due[#due + 1] = {unit = unit, key = key, item = item, name = sub(item, 1, 24)}
    open_conversation(unit, due[#due].name) -- it fails on damage, which must come before a write
  end
end

if #due == 0 then return answer(0) end
begin_writes()
for _, message in ipairs(due) do
  local chat, seq = open_conversation(message.unit, message.name), sub(message.item, 25)
  if call('ZREMRANGEBYSCORE', key_of(chat, 'messages'), seq, seq) == 1 then
    chat.messages = chat.messages - 1
    save_head(chat)
  end
  call('HDEL', key_of(chat, 'large'), seq)
  call('ZREM', message.key, message.item)
end
return answer_written(#due)
