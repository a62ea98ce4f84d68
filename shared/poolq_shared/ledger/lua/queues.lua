#!lua flags=no-writes
-- The fleet's work: requests that run, bytes in use, the counters, and each queue that holds any.

local queues = {}
for _, queue in ipairs(call('SMEMBERS', QUEUES)) do
  local served = served_until(string.match(queue, '^[^:]+')) > NOW
  queues[#queues + 1] = {queue, call('ZCARD', key('waiting', queue)), served and 1 or 0}
end
return {call('ZCARD', LEASES), number_in(ROOM, 'total'), call('HGETALL', STATE), queues}
