#!lua
-- Reserves room for a request's inputs and outputs, or renews that reservation during an upload.

local batch, first, inputs = ARGV[1], tonumber(ARGV[2]), ARGV[3]
local bytes, budget, gate, most = tonumber(ARGV[4]), tonumber(ARGV[5]), ARGV[6], tonumber(ARGV[7])

-- How long a silent producer keeps its reservation. It renews it with every few megabytes.
local UPLOAD_MS = 60000

local size = number_in(keys.batch(batch), 'size')
if first < size then return {'recorded'} end
if first > size then return {'lost'} end
if most > 0 and call('ZCARD', keys.gate(gate)) >= most then return {'gate'} end

if call('HEXISTS', keys.room, inputs) == 0 and number_in(keys.room, 'total') + bytes > budget then
  if call('HEXISTS', keys.batch(batch), 'growing') == 1 then -- Its producer is alive.
    call('HSET', keys.batch(batch), 'growing', TIMESTAMP)
  end
  local uploading = call('ZCOUNT', keys.expiries, '-inf', NOW + UPLOAD_MS) > 0
  local latest = call('XREVRANGE', keys.freed, '+', '-', 'COUNT', 1)[1]
  local moving = uploading or number_in(keys.state, 'open') > 0
  return {moving and 'wait' or 'stalled', latest and latest[1] or '0'}
end
set_room(inputs, bytes)
call('ZADD', keys.expiries, NOW + UPLOAD_MS, inputs)
return {'reserved'}
