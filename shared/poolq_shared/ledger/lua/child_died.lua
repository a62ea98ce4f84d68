#!lua flags=allow-oom
-- A worker reports that the process running a request died, or was stopped at the time limit.

local id, delivery, worker, cause, detail = unpack(ARGV)
local MOST_CRASHES = 3

local request = find_request(id)
if not request or request.token == '' or request.delivery ~= delivery or request.worker ~= worker then
  return
end
abandon_attempt(request)
if is_pack(request) then
  split(request)
elseif cause == 'time_limit' then
  fail(request, GENERAL_ERROR,
    'the job was stopped at its time_limit of ' .. request.time_limit .. ' s; raise time_limit')
elseif request.crashes + 1 >= MOST_CRASHES then
  fail(request, UNEXPECTED, 'the job crashed its worker process ' .. MOST_CRASHES ..
    ' times (' .. detail .. '); see the log of ' .. worker)
else
  update(request, {crashes = request.crashes + 1})
  run_again(request)
end
