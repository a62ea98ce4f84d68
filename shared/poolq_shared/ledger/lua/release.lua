#!lua flags=allow-oom
-- Frees the tensors that a store keeps for the listed jobs.

local store, jobs = ARGV[1], words(ARGV[2])

local unread = number_in(store, 'open') == 0
if unread and #jobs == number_in(store, 'kept') then return drop_store(store) end
free_jobs(store, jobs)
local bookkeeping = call('HEXISTS', store, 'request') == 1 and 3 or 1
if unread and call('HLEN', store) <= bookkeeping then drop_store(store) end
