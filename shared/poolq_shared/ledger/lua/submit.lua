#!lua
-- Records a request whose inputs are stored, and publishes it unless its gate is full.
-- Jobs that the producer refused, or found done already, get their outcomes here.

local fields = cjson.decode(ARGV[1])
local first, count, stored = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local settled, refused, report = tonumber(ARGV[5]), tonumber(ARGV[6]), ARGV[7]
local parked, growing = ARGV[8] == '1', ARGV[9] == '1'
local batch, inputs = key('batch', fields.batch), fields.inputs

local size = number_in(batch, 'size')
local reserved = call('HEXISTS', ROOM, inputs) == 1
if not reserved then call('UNLINK', inputs) end
if first ~= size then return first < size and 'recorded' or 'lost' end
if not reserved or call('HLEN', inputs) ~= stored then return 'incomplete' end

call('ZREM', EXPIRIES, inputs)
call('HSET', batch, 'format', FORMAT, 'size', first + count)
call('HSETNX', batch, 'created', TIMESTAMP)
fields.format, fields.sequence = FORMAT, ''
fields.attempts, fields.crashes, fields.expiries = 0, 0, 0
if growing then call('HSET', batch, 'growing', TIMESTAMP) end
if settled > 0 then append_outcomes(fields, report, settled, refused) end
if fields.jobs ~= '' then open_request(fields, parked) else retire_inputs(inputs) end
renew_batch(fields.batch)
return 'recorded'
