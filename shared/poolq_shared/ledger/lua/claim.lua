#!lua flags=allow-oom
-- Starts an attempt at a queued request. A duplicate message gets nothing.

local id, token, delivery, worker, device, lease = unpack(ARGV)

local SMALL_BYTES = 65536

local request = find_request(id)
if not request then return false end
if request.state == 'queued' then
  withdraw(request)
  update(request, {
    state = 'running', token = token, delivery = delivery, worker = worker, device = device,
    started = request.resumed and request.started or TIMESTAMP, attempts = request.attempts + 1,
  })
  call('ZADD', keys.leases, NOW + lease, id)
  call('HSETNX', keys.batch(request.batch), 'started', TIMESTAMP)
elseif request.token ~= token then
  return false
end
-- A lone small input comes along, which saves its job a round trip.
local lone, input = request.jobs .. ':0', false
if call('HLEN', request.inputs) == 3 and call('HSTRLEN', request.inputs, lone) <= SMALL_BYTES then
  input = call('HGET', request.inputs, lone)
end
return {
  request.jobs,
  request.inputs,
  tonumber(request.attempts),
  first_served(later_routes(request)) and 1 or 0,
  call('HGET', request.inputs, 'request'),
  input,
}
