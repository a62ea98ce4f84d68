#!lua flags=allow-oom
-- Ends an attempt that has done nothing, and puts its request at the back for another worker.

local request = find_request(ARGV[1])
if not request or request.token ~= ARGV[2] then return end
abandon_attempt(request)
update(request, {attempts = request.attempts - 1, sequence = ''})
run_again(request)
