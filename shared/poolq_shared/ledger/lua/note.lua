#!lua flags=allow-oom
-- Sets a field of a batch's record, unless that has expired.

local batch = keys.batch(ARGV[1])
if call('EXISTS', batch) == 1 then call('HSET', batch, ARGV[2], ARGV[3]) end
