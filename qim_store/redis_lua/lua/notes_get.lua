#!lua flags=no-writes,no-cluster
-- Arguments: for each note its unit and its key.
-- Returns: their values, or nil.
--#include basics
--#include guard

local values = {}
while more() do values[#values + 1] = call('HGET', root .. take() .. '/notes', take()) end
return answer(values)
