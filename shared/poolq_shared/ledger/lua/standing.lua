#!lua flags=no-writes
-- Where a job stands: unknown, finished, running, queued, or queued with no live worker.

local batch, index = ARGV[1], ARGV[2]

if tonumber(index) >= number_in(key('batch', batch), 'size') then return {'unknown', ''} end
local request = request_of_job(batch, index)
if not request then return {'finished', ''} end
if request.state == 'running' then return {'running', request.worker} end
return {first_served(words(request.routes)) and 'queued' or 'unserved', request.routes}
