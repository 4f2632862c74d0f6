-- A claim is stored behind what `claim_blocks` needs of it: when it expires, its seq (0 while it
-- is only reserved) and its message id.

local CLAIM_GRACE_MS = 60000 -- for writers whose clocks are behind

local function blocks(key, wanted, now)
  local held = call('GET', key)
  if not held then return false end
  local expires, seq, message_id = struct.unpack('>I8I8Bc0', held)
  return expires > now and (seq ~= 0 or message_id ~= select(3, struct.unpack('>I8I8Bc0', wanted)))
end

local function save_claim(key, claim, now)
  local left = math.max(0, struct.unpack('>I8', claim) - now)
  call('SET', key, claim, 'PX', decimal(left + CLAIM_GRACE_MS))
end
