#!lua flags=no-writes
-- The jobs that an attempt may still give an outcome: none, if it is stale.

local request = call('HMGET', keys.request(ARGV[1]), 'token', 'jobs')
return request[1] == ARGV[2] and request[2] or ''
