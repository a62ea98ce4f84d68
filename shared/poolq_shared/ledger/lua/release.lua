#!lua flags=allow-oom
-- Frees the tensors that a store keeps for the listed jobs. If a batch is named, their outputs have
-- been written to files, which tells them from outputs that expired.

local store, jobs, batch = ARGV[1], words(ARGV[2]), ARGV[3]

if batch then
  local written = keys.written(batch)
  for _, job in ipairs(jobs) do call('SETBIT', written, job, 1) end
  call('PEXPIRE', written, RETENTION_MS)
end

if call('HEXISTS', store, 'request') == 0 then -- Outputs, beside which there is only `kept`.
  if #jobs == number_in(store, 'kept') then return drop_store(store) end
  free_jobs(store, jobs)
  if call('HLEN', store) <= 1 then drop_store(store) end
  return
end

for _, job in ipairs(jobs) do
  if call('HSETNX', store, 'released:' .. job, 1) == 1 then call('HINCRBY', store, 'kept', -1) end
end
free_jobs(store, jobs)
if number_in(store, 'open') == 0 and number_in(store, 'kept') == 0 then drop_store(store) end
