#!lua flags=no-writes
-- The time; then for each listed batch, and for the tiles of its unfinished jobs, the record and
-- the routes that it waits for in vain.

-- Of a batch's first and last requests. Those between seldom differ in their device.
local SAMPLE = 8
local MOST_TILED = 100

local function unserved(batch)
  local open = keys.open_requests(batch)
  for _, ids in ipairs({call('ZRANGE', open, 0, SAMPLE), call('ZRANGE', open, -SAMPLE, -1)}) do
    for _, id in ipairs(ids) do
      local state, routes = unpack(call('HMGET', keys.request(id), 'state', 'routes'))
      if routes and state ~= 'running' and not first_served(words(routes)) then return routes end
    end
  end
  return ''
end

local function record(batch)
  return {batch, call('HGETALL', keys.batch(batch)), unserved(batch)}
end

-- A producer records a job after its tiles; or, if that goes wrong, its failure.
local function is_unfinished(batch, tiles)
  local parent = call('HGET', keys.batch(tiles), 'parent')
  if not parent then return false end
  local is_recorded = tonumber(string.match(parent, ':(%d+)')) < number_in(keys.batch(batch), 'size')
  return not is_recorded or call('EXISTS', keys.request(parent)) == 1
end

local found = {TIMESTAMP}
for _, batch in ipairs(ARGV) do
  local records = {record(batch)}
  for _, tiles in ipairs(call('SRANDMEMBER', keys.tiled(batch), MOST_TILED)) do
    if is_unfinished(batch, tiles) then records[#records + 1] = record(tiles) end
  end
  found[#found + 1] = records
end
return found
