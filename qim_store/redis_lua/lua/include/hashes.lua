-- Many fields of a hash at once, which costs far less than a command for each.

local function get_fields(key, fields)
  local values = {}
  for first = 1, #fields, CHUNK do
    local part = call('HMGET', key, unpack(fields, first, math.min(first + CHUNK - 1, #fields)))
    if #fields <= CHUNK then return part end
    for i = 1, #part do values[first + i - 1] = part[i] end
  end
  return values
end

-- `pairs` has a field, its value, the next field, and so on.
local function set_fields(key, pairs)
  for first = 1, #pairs, CHUNK do
    call('HSET', key, unpack(pairs, first, math.min(first + CHUNK - 1, #pairs)))
  end
end
