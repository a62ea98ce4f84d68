-- Tensor stores, and their room: the bytes that they are counted for against Redis's memory.
--
-- A store is a hash with a request's inputs, or one attempt's outputs. Field `<job>:<n>` is the
-- job's nth chunk. `kept` counts the jobs whose tensors outlive their request, and `open` the
-- requests that still read it.

local function set_room(store, bytes)
  local change = bytes - number_in(keys.room, store)
  if bytes > 0 then call('HSET', keys.room, store, bytes) else call('HDEL', keys.room, store) end
  if change ~= 0 then call('HINCRBY', keys.room, 'total', change) end
  if change < 0 then -- Wakes the producers that wait for room.
    call('XADD', keys.freed, 'MAXLEN', 1, '*', 'bytes', -change)
    call('PEXPIRE', keys.freed, RETENTION_MS)
  end
end

local function drop_store(store)
  call('UNLINK', store)
  call('ZREM', keys.expiries, store)
  set_room(store, 0)
end

local function keep_store(store, bytes)
  set_room(store, math.max(bytes, 1))
  call('PEXPIRE', store, RETENTION_MS)
  call('ZADD', keys.expiries, NOW + RETENTION_MS, store)
end

local function free_jobs(store, jobs)
  local freed = 0
  for _, job in ipairs(jobs) do
    for chunk = 0, math.huge do
      local field = job .. ':' .. chunk
      freed = freed + call('HSTRLEN', store, field)
      if call('HDEL', store, field) == 0 then break end
    end
  end
  if freed > 0 then set_room(store, math.max(number_in(keys.room, store) - freed, 1)) end
end

-- Called when no request reads these inputs any more. Those of failed jobs stay for a retry.
local function retire_inputs(store)
  if number_in(store, 'kept') == 0 then return drop_store(store) end
  local bytes = 0
  for _, field in ipairs(call('HKEYS', store)) do bytes = bytes + call('HSTRLEN', store, field) end
  keep_store(store, bytes)
end
