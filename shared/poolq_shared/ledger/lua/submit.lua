#!lua
-- Records a request whose inputs are stored, and publishes it unless its gate is full.
-- Jobs that the producer refused get their outcomes here.

local fields = cjson.decode(ARGV[1])
local first, count, stored = tonumber(ARGV[2]), tonumber(ARGV[3]), tonumber(ARGV[4])
local refused, refusals = tonumber(ARGV[5]), ARGV[6]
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
if refused > 0 then append_outcomes(fields, refusals, refused, refused) end
if fields.jobs ~= '' then open_request(fields) else retire_inputs(inputs) end
renew_batch(fields.batch)
return 'recorded'
