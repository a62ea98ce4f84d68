#!lua flags=no-writes
-- Where a job stands: unknown, finished, running, tiled, queued, or queued with no live worker.

local batch, index = ARGV[1], ARGV[2]

if tonumber(index) >= number_in(keys.batch(batch), 'size') then return {'unknown', ''} end
local request = request_of_job(batch, index)
if not request then return {'finished', ''} end
if request.state == 'running' then return {'running', request.worker} end
if not first_served(words(request.routes)) then return {'unserved', request.routes} end
local tiles = request.tiles and keys.batch(request.tiles)
if tiles and (request.resumed or number_in(tiles, 'finished') > 0) then
  return {'tiled', number_in(tiles, 'finished') .. ' of ' .. number_in(tiles, 'size')}
end
return {'queued', request.routes}
