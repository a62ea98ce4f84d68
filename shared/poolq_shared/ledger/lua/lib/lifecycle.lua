-- Opens and closes requests, and records outcomes.
--
-- `request.jobs` lists the jobs that have no outcome yet. A job leaves that list in the same
-- script that appends its outcome, so it gets exactly one.

local GENERAL_ERROR, NETWORK_NOT_LOADED, UNEXPECTED, INFER_CANCELLED = -1, -3, -7, -13

-- A batch expires only while none of its requests is open.
local function renew_batch(batch)
  local open = call('EXISTS', key('batch', batch, 'open')) == 1
  for _, name in ipairs({key('batch', batch), key('batch', batch, 'outcomes')}) do
    if open then call('PERSIST', name) else call('PEXPIRE', name, RETENTION_MS) end
  end
end

local function open_request(fields)
  local request = {id = fields.id}
  fields.state, fields.queues, fields.token = 'held', '', ''
  fields.worker, fields.device, fields.started = '', '', ''
  update(request, fields)
  call('ZADD', key('batch', request.batch, 'open'), string.match(request.jobs, '%d+'), request.id)
  call('HINCRBY', request.inputs, 'open', 1)
  call('HINCRBY', STATE, 'open', 1)
  watch_timeout(request)
  enter_gate(request)
end

local function close_request(request)
  if request.state == 'queued' then withdraw(request) end
  call('DEL', key('request', request.id))
  call('ZREM', LEASES, request.id)
  call('ZREM', TIMEOUTS, request.id)
  call('ZREM', key('batch', request.batch, 'open'), request.id)
  call('HINCRBY', STATE, 'open', -1)
  if call('HINCRBY', request.inputs, 'open', -1) <= 0 then retire_inputs(request.inputs) end
  leave_gate(request)
  renew_batch(request.batch)
end

local function append_outcomes(request, report, count, failed, outputs)
  call('XADD', key('batch', request.batch, 'outcomes'), '*',
    'report', report, 'request', request.id, 'inputs', request.inputs, 'outputs', outputs or '',
    'attempts', request.attempts, 'worker', request.worker or '', 'device', request.device or '',
    'started', request.started or '', 'finished', TIMESTAMP)
  call('HINCRBY', key('batch', request.batch), 'finished', count)
  if failed > 0 then call('HINCRBY', request.inputs, 'kept', failed) end
end

-- Gives these jobs an outcome that the ledger itself decided.
local function decide(request, jobs, status, message)
  local results = {}
  for i, job in ipairs(jobs) do results[i] = {tonumber(job), status, message} end
  append_outcomes(request, cmsgpack.pack({results}), #jobs, status == INFER_CANCELLED and 0 or #jobs)
end

local function fail(request, status, message)
  if request.jobs ~= '' then decide(request, words(request.jobs), status, message) end
  close_request(request)
end

local function outputs_of(id, token)
  return key('outputs', id, token)
end

-- Ends the running attempt: its token no longer commits.
local function abandon_attempt(request)
  call('UNLINK', outputs_of(request.id, request.token))
  call('ZREM', LEASES, request.id)
  update(request, {token = ''})
end

local function run_again(request)
  if request.jobs == '' then return close_request(request) end
  watch_timeout(request)
  publish(request)
end

-- Replaces a pack by one request for each job, so that a job that crashes or hangs fails alone.
local function split(request)
  for _, job in ipairs(words(request.jobs)) do
    local single = {}
    for field, value in pairs(request) do single[field] = value end
    single.id, single.jobs = request.id .. ':' .. job, job
    open_request(single)
  end
  close_request(request)
end

local function is_pack(request)
  return string.find(request.jobs, ' ', 1, true) ~= nil
end
