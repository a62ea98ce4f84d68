#!lua flags=allow-oom
-- A worker says that it lives, and renews the leases of the deliveries that it is running.
-- One that no longer takes requests sends no description.

local worker, description, routes, lease = ARGV[1], ARGV[2], words(ARGV[3]), tonumber(ARGV[4])
local WORKERS = key('workers')

for i = 5, #ARGV do
  local id = string.match(ARGV[i], '^[^#]*')
  local owner = call('HMGET', key('request', id), 'worker', 'delivery')
  if owner[1] == worker and owner[2] == ARGV[i] then call('ZADD', LEASES, 'XX', NOW + lease, id) end
end

local leaving = description == ''
if leaving and call('HDEL', WORKERS, worker) == 0 then return end

-- A route's latest score outlives its workers: it tells how long the route has gone unserved.
for _, route in ipairs(routes) do
  local serving = key('serving', route)
  for _, gone in ipairs(due(serving)) do
    call('ZREM', serving, gone)
    if route == 'ANY' then call('HDEL', WORKERS, gone) end
  end
  call('ZADD', serving, leaving and NOW or NOW + lease, worker)
  call('PEXPIRE', serving, RETENTION_MS)
end
if not leaving then
  call('HSET', WORKERS, worker, description)
  call('PEXPIRE', WORKERS, RETENTION_MS)
  call('HSET', STATE, 'lease', lease)
end
