#!lua flags=no-writes
-- The descriptions of the live workers.

local descriptions = {}
for _, worker in ipairs(call('ZRANGEBYSCORE', keys.serving('ANY'), '(' .. NOW, '+inf')) do
  descriptions[#descriptions + 1] = call('HGET', keys.workers, worker) or nil
end
return descriptions
