#!lua flags=no-writes
-- The fleet's work: requests that run, bytes in use, the counters, and each queue that holds any.

local queues = {}
for _, queue in ipairs(call('SMEMBERS', keys.queues)) do
  local served = served_until(string.match(queue, '^[^:]+')) > NOW
  queues[#queues + 1] = {queue, call('ZCARD', keys.waiting(queue)), served and 1 or 0}
end
return {call('ZCARD', keys.leases), number_in(keys.room, 'total'), call('HGETALL', keys.state), queues}
