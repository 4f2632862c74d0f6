-- Adding entries to the ends of mailboxes. The usual entry costs no command of its own: tails are
-- read and written many at once. Damage to one mailbox never stops a batch. It is noted in that
-- user's proof, or left for their reads to find.

local TAIL_MAX_BYTES = TAIL_HEAD_BYTES + 18 * REF_BYTES
local USERS_AT_ONCE = 256 -- with more, Lua's strings outgrow the processor's cache
local USERS_FORMAT, FEW_USERS = string.rep('c8', USERS_AT_ONCE), 24
local TIDY_EVERY_ENTRIES, TIDY_EVERY_BUCKETS = 512, 32
local NO_PROOF, UNSEALED = string.rep('\0', PROOF_HEAD_BYTES), string.rep('\0', 6)

-- `fields` has a ref, its payload, the next ref, and so on. The refs share their key.
local function store_payloads(bucket, fields)
  if #fields == 0 then return end
  local key = payloads_key(bucket, fields[1])
  set_fields(key, fields)
  expire_with(bucket, key)
end

-- No mailbox has an entry above the position `begun` yet.
local function open_batch(shard, tenant, header, begun)
  local keys = tenant_keys(shard, tenant)
  call('HLEN', keys.tails) -- a wrong type must fail before anything is written
  call('HLEN', keys.proofs)
  local bucket = bucket_of(keys, header)
  return {keys = keys, bucket = bucket, begun = begun, empty_tail = bucket.tag .. pack('>I3', 0),
    users = {}, added = {}, fields = {}, untidy = {}}
end

-- Spreads users' turns to be tidied, or all of a group's members would be due in one call.
local function phase_of(user)
  local a, b, c, d = struct.unpack('<I2I2I2I2', user)
  return a + 7 * b + 31 * c + 127 * d + math.floor(a / 509)
end

local function with_loss(proof, through)
  if #proof >= PROOF_HEAD_BYTES and below(position(through), position(proof, 9)) then
    return proof
  end
  return sub(proof, 1, 8) .. through .. sub(proof, PROOF_HEAD_BYTES + 1)
end

-- Move refs to a bucket's string, which should hold `stored`. Returns its new count, and the
-- position through which entries were lost if it didn't.
local function spill(bucket, user, stored, joined)
  local key, count = bucket.prefix .. user, #joined / REF_BYTES
  if stored > 0 and redis.pcall('APPEND', key, joined) == (stored + count) * REF_BYTES then
    return stored + count
  end
  set_in(bucket, key, joined)
  if stored == 0 then return count end
  local first = position_in(bucket, joined)
  return count, packed_position({first[1], math.max(0, first[2] - 1)})
end

-- The proof of a user who is about to get their first entry in this batch's bucket.
local function sealed_proof(batch, user, tail, proof)
  local sound, record = agree(tail, proof)
  if not sound then return with_loss(NO_PROOF, batch.begun) end
  if not record then return proof end
  local stored = struct.unpack('>I3', tail, TAG_BYTES + 1)
  local waiting = sub(tail, TAIL_HEAD_BYTES + 1)
  local count, lost = spill(bucket_of(batch.keys, record), user, stored, waiting)
  proof = sub(proof, 1, -#UNSEALED - 1) .. sub(tail, -REF_BYTES) .. pack('>I3', count)
  return lost and with_loss(proof, lost) or proof
end

-- `openers` are indexes into `users` and their old `tails`.
local function open_bucket_for(batch, openers, users, tails)
  local key, own, fields = batch.keys.proofs, {}, {}
  for n, i in ipairs(openers) do own[n] = users[i] end
  local proofs, record = call('HMGET', key, unpack(own)), batch.bucket.header .. UNSEALED
  for n, i in ipairs(openers) do
    local proof = NO_PROOF
    if proofs[n] or tails[i] then
      proof = sealed_proof(batch, own[n], tails[i], proofs[n])
      if (batch.bucket.number + phase_of(own[n])) % TIDY_EVERY_BUCKETS == 0 then
        batch.untidy[own[n]] = true
      end
    end
    fields[2 * n - 1] = own[n]
    fields[2 * n] = proof .. record
  end
  call('HSET', key, unpack(fields))
end

local function shortened(batch, user, tail)
  local bucket, stored = batch.bucket, struct.unpack('>I3', tail, TAG_BYTES + 1)
  local count, lost = spill(bucket, user, stored, sub(tail, TAIL_HEAD_BYTES + 1, -REF_BYTES - 1))
  local proof = lost and call('HGET', batch.keys.proofs, user)
  if proof then call('HSET', batch.keys.proofs, user, with_loss(proof, lost)) end
  if (count + phase_of(user)) % TIDY_EVERY_ENTRIES < count - stored then
    batch.untidy[user] = true
  end
  return pack('>c4I3c3', bucket.tag, count, sub(tail, -REF_BYTES))
end

-- Each of `users` gets `ref`, or else their own refs in `added`.
local function write_tails(batch, users, ref, added)
  local key, tag, fields, find = batch.keys.tails, batch.bucket.tag, batch.fields, string.find
  local tails, count = call('HMGET', key, unpack(users)), #users
  local openers, long = {}, {}
  for i = 1, count do
    local user, tail = users[i], tails[i]
    if not tail or find(tail, tag, 1, true) ~= 1 then
      openers[#openers + 1], tail = i, batch.empty_tail
    end
    tail = tail .. (ref or added[user])
    fields[2 * i - 1] = user
    fields[2 * i] = tail
    if #tail > TAIL_MAX_BYTES then long[#long + 1] = i end
  end
  if #openers > 0 then open_bucket_for(batch, openers, users, tails) end
  for _, i in ipairs(long) do fields[2 * i] = shortened(batch, users[i], fields[2 * i]) end
  call('HSET', key, unpack(fields, 1, 2 * count))
end

local function write_waiting(batch)
  if #batch.users == 0 then return end
  write_tails(batch, batch.users, nil, batch.added)
  batch.users, batch.added = {}, {}
end

-- `packed` has no repeats, and `ref` is above every entry of those users. A few wait for more,
-- so that small dispatches share their commands.
local function add_entries(batch, ref, packed)
  if #packed < 8 * FEW_USERS then
    local users, added = batch.users, batch.added
    for at = 1, #packed, 8 do
      local user = sub(packed, at, at + 7)
      local earlier = added[user]
      if not earlier then users[#users + 1] = user end
      added[user] = earlier and earlier .. ref or ref
    end
    if #users >= USERS_AT_ONCE then write_waiting(batch) end
    return
  end
  write_waiting(batch)
  for at = 1, #packed, 8 * USERS_AT_ONCE do
    local count = math.min(USERS_AT_ONCE, (#packed - at + 1) / 8)
    local users = {struct.unpack(sub(USERS_FORMAT, 1, 2 * count), packed, at)}
    users[count + 1] = nil -- where the unpacking ended
    write_tails(batch, users, ref)
  end
end

local function tidy(keys, user, cap)
  local box = open_mailbox(keys, user, fields_of(keys, user))
  apply_cap(box, cap)
  free_below_floor(box)
end

local function close_batch(batch, cap)
  write_waiting(batch)
  -- Readers apply the cap exactly. This only gives the memory back.
  for user in pairs(batch.untidy) do pcall(tidy, batch.keys, user, cap) end
end
