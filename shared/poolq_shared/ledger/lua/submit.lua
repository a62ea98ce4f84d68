#!lua
-- Records a request whose inputs are stored, and publishes it unless its gate is full.
-- Jobs that the producer refused, or found done already, get their outcomes here.

local fields = cjson.decode(ARGV[1])
local first, count, stored = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local settled, refused, report = tonumber(ARGV[5]), tonumber(ARGV[6]), ARGV[7]
local parked, growing = ARGV[8] == '1', ARGV[9] == '1'
local tally = ARGV[10]
local batch, inputs = keys.batch(fields.batch), fields.inputs

local size = number_in(batch, 'size')
local reserved = call('HEXISTS', keys.room, inputs) == 1
if not reserved then call('UNLINK', inputs) end
if first ~= size then return first < size and 'recorded' or 'lost' end
if size > 0 and call('HEXISTS', batch, 'stopped') == 1 then
  drop_store(inputs)
  return 'stopped'
end
if not reserved or call('HLEN', inputs) ~= stored then return 'incomplete' end

call('ZREM', keys.expiries, inputs)
call('HSET', batch, 'format', fields.format, 'size', first + count)
call('HSETNX', batch, 'created', TIMESTAMP)
fields.sequence = ''
fields.attempts, fields.crashes, fields.expiries = 0, 0, 0
if growing then call('HSET', batch, 'growing', TIMESTAMP) end
if fields.parent then call('HSET', batch, 'parent', fields.parent, 'later', ARGV[11]) end
if settled > 0 then
  append_outcomes(fields, report, tally, settled, refused)
  call('HINCRBY', batch, 'settled', settled)
end
if fields.jobs ~= '' then open_request(fields, parked) else retire_inputs(inputs) end
renew_batch(fields)
return 'recorded'
