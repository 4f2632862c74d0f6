-- Adding entries to the ends of mailboxes. The usual entry costs one APPEND; all else is done
-- once for a batch, or once for a user's bucket. Damage to one mailbox never stops a batch: it is
-- left for that user's reads to find.

local TIDY_EVERY_BYTES, TIDY_PROOF_BYTES = 256 * REF_BYTES, 40 * RECORD_BYTES

local function expire_with(bucket, key)
  if bucket.expires == 0 then return end
  bucket.deadline = bucket.deadline or decimal(bucket.expires)
  call('PEXPIREAT', key, bucket.deadline)
end

-- `fields` has a ref, its payload, the next ref, and so on. The refs share their key.
local function store_payloads(bucket, fields)
  if #fields == 0 then return end
  local key = payloads_key(bucket, fields[1])
  set_fields(key, fields)
  expire_with(bucket, key)
end

local function open_batch(shard, tenant, header)
  local keys = tenant_keys(shard, tenant)
  call('HLEN', keys.newest) -- a wrong type must fail before anything is written
  call('HLEN', keys.proofs)
  local bucket = bucket_of(keys, header)
  return {keys = keys, bucket = bucket, epoch = pack('>I2', bucket.epoch), newest = {},
    openers = {}, first_refs = {}, untidy = {}}
end

-- `users` is packed and has no repeats. `ref` is above every entry of theirs.
local function add_entries(batch, ref, users)
  local prefix, newest, seq, try = batch.bucket.prefix, batch.newest, batch.epoch .. ref, redis.pcall
  local count = #newest
  for at = 1, #users, 8 do
    local user = sub(users, at, at + 7)
    local bytes = try('APPEND', prefix .. user, ref)
    newest[count + 1], newest[count + 2], count = user, seq, count + 2
    if bytes == REF_BYTES then
      local opened = #batch.openers + 1
      batch.openers[opened], batch.first_refs[opened] = user, ref
    elseif type(bytes) == 'number' and bytes % TIDY_EVERY_BYTES == 0 then
      batch.untidy[user] = true
    end
  end
end

-- The proof of a user whose entry `ref` has just made this bucket's key, less that bucket.
local function sealed_proof(batch, user, proof, newest, ref)
  if not proof and not newest then return NO_PROOF end
  local floor = is_proof(proof) and sub(proof, 1, 8) or packed_position(START)
  if not newest then
    local offset = struct.unpack('>I6', ref)
    return floor .. packed_position({batch.bucket.epoch, math.max(0, offset - 1)})
  end
  if not is_proof(proof) or #proof == PROOF_HEAD_BYTES then return floor .. newest end
  local previous = bucket_of(batch.keys, sub(proof, -RECORD_BYTES))
  if previous.number == batch.bucket.number then -- so the key was there before
    return floor .. newest .. sub(proof, PROOF_HEAD_BYTES + 1, -RECORD_BYTES - 1)
  end
  local count = size_of(previous.prefix .. user)
  return sub(proof, 1, -#UNSEALED - 1) .. sub(newest, 3) .. pack('>I4', count)
end

local function tidy(keys, user, cap)
  local box = open_mailbox(keys, user, call('HGET', keys.newest, user))
  apply_cap(box, cap)
  free_below_floor(box)
end

local function close_batch(batch, cap)
  local keys, bucket, openers = batch.keys, batch.bucket, batch.openers
  local proofs, newest = get_fields(keys.proofs, openers), get_fields(keys.newest, openers)
  local record, fields = bucket.header .. UNSEALED, {}
  for i, user in ipairs(openers) do
    local proof = sealed_proof(batch, user, proofs[i], newest[i], batch.first_refs[i])
    fields[2 * i - 1], fields[2 * i] = user, proof .. record
    if #proof > TIDY_PROOF_BYTES then batch.untidy[user] = true end
    expire_with(bucket, bucket.prefix .. user)
  end
  set_fields(keys.proofs, fields)
  set_fields(keys.newest, batch.newest)
  -- Readers apply the cap exactly. This only gives the memory back.
  for user in pairs(batch.untidy) do pcall(tidy, keys, user, cap) end
end
