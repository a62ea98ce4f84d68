#!lua flags=allow-oom
-- Notes the matrix that a batch has written, so that no later look at the batch writes it again.

local batch = key('batch', ARGV[1])
if call('EXISTS', batch) == 1 then call('HSET', batch, 'stacked', ARGV[2]) end
