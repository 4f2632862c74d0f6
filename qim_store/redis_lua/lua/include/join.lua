-- Finds the messages that a page's entries announce, on a store that has one instance.
--
-- A stored payload is its arrival time (6 bytes), and then a CommitEvent in MessagePack. That
-- starts with an array's header, the format, the kind, an id, the conversation, the version and the
-- seq. Any other shape, and any message that is not found, is left for the caller to fetch.
--#include conversation

local FORMAT_AT, CONVERSATION_AT, VERSION_AT = 8, 30, 54
local UINT_FORMATS = {[0xcc] = '>B', [0xcd] = '>I2', [0xce] = '>I4', [0xcf] = '>I8'}

-- Returns a MessagePack number, and where the next value starts.
local function uint_at(payload, at)
  local first = string.byte(payload, at)
  if first < 0x80 then return first, at + 1 end
  return struct.unpack(UINT_FORMATS[first], payload, at + 1)
end

-- A run is one conversation's entries whose seqs follow each other, so that one command reads their
-- messages. Returns the runs, and for each payload its run or false.
local function runs_of(payloads)
  local runs, run_at, latest = {}, {unpack(payloads)}, {} -- the copy gives the table its size
  local byte, unpack_from = string.byte, struct.unpack
  for i = 1, #payloads do
    local payload, run = payloads[i], false
    local format, kind, _, id_bytes = byte(payload, FORMAT_AT, FORMAT_AT + 3)
    if format == 1 and kind == 0 and id_bytes == 16 then
      local name, version, seq = unpack_from('c24BB', payload, CONVERSATION_AT)
      if version >= 0x80 or seq >= 0x80 then
        seq = uint_at(payload, select(2, uint_at(payload, VERSION_AT)))
      end
      run = latest[name]
      if run and seq == run.stop then
        run.stop = seq + 1
      else
        run = {name = name, first = seq, stop = seq + 1, used = 0}
        runs[#runs + 1], latest[name] = run, run
      end
    end
    run_at[i] = run
  end
  return runs, run_at
end

local function find_messages(payloads)
  local runs, records = runs_of(payloads)
  local keys, found = {}, {}
  for _, run in ipairs(runs) do
    local name = run.name
    if keys[name] == nil then
      local unit = call('HGET', BUCKET_HINTS, name)
      keys[name] = unit and key_of({bucket = root .. unit .. '/', name = name}, 'messages')
    end
    if keys[name] then
      local own = call('ZRANGEBYSCORE', keys[name], decimal(run.first), decimal(run.stop - 1))
      found[run] = #own == run.stop - run.first and own
    end
  end
  for i = 1, #records do
    local run = records[i]
    local own = found[run]
    if own then run.used = run.used + 1 end
    records[i] = own and own[run.used] or false
  end
  return records
end

-- For each payload, its message's record or false. It gives false alone if it meets damage, which
-- the caller will meet too when it fetches the messages.
local function messages_for(payloads)
  local sound, records = pcall(find_messages, payloads)
  return sound and records
end
