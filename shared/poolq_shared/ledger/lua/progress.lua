#!lua flags=no-writes
-- The time, and for each listed batch its record and the routes that it waits for in vain.

-- Of a batch's first and last requests. Those between seldom differ in their device.
local SAMPLE = 8

local function unserved(batch)
  local open = key('batch', batch, 'open')
  for _, ids in ipairs({call('ZRANGE', open, 0, SAMPLE), call('ZRANGE', open, -SAMPLE, -1)}) do
    for _, id in ipairs(ids) do
      local state, routes = unpack(call('HMGET', key('request', id), 'state', 'routes'))
      if routes and state ~= 'running' and not first_served(words(routes)) then return routes end
    end
  end
  return ''
end

local found = {TIMESTAMP}
for _, batch in ipairs(ARGV) do
  found[#found + 1] = {call('HGETALL', key('batch', batch)), unserved(batch)}
end
return found
