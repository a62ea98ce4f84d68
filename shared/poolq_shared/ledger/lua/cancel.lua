#!lua flags=allow-oom
-- Cancels one job, or with an empty index all the jobs of the listed requests. Returns how many.

local batch, index, token = ARGV[1], ARGV[2], ARGV[3]

if index ~= '' then
  -- The token lets a caller that repeats this script, having lost the reply, learn that it won.
  local receipt = keys.cancelled(token)
  local request = request_of_job(batch, index)
  if not request then return call('EXISTS', receipt) end
  local left = {}
  for _, job in ipairs(words(request.jobs)) do
    if job ~= index then left[#left + 1] = job end
  end
  call('SET', receipt, 1, 'EX', 600)
  return cancel_jobs(request, {index}, table.concat(left, ' '))
end

-- A producer that is still adding jobs is told to stop.
if call('HEXISTS', keys.batch(batch), 'growing') == 1 then
  call('HSET', keys.batch(batch), 'stopped', 1)
end
local count = 0
for i = 4, #ARGV do
  local request = find_request(ARGV[i])
  if request and request.jobs ~= '' then
    count = count + cancel_jobs(request, words(request.jobs), '')
  end
end
return count
