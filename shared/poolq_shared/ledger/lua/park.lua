#!lua flags=allow-oom
-- Ends an attempt that has handed its job out as tiles. The request runs again when they are over.

local request = find_request(ARGV[1])
if not request or request.token ~= ARGV[2] then return end
call('ZREM', keys.leases, request.id)
if request.jobs == '' then return close_request(request) end
-- Carrying on is no new attempt, and the request's place in its gate is for its tiles.
update(request, {attempts = request.attempts - 1, resumed = 1})
leave_gate(request)
park(request)
