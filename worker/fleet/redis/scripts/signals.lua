-- Whether a running job has been cancelled, whether it may still run again, and the answers that have come for its
-- open tool calls.
--
-- From prelude.lua: allow_when_full, args, key, read, reply
-- From records.lua: signal, signal_field
-- From sessions.lua: may_rerun_unnoticed
-- From caps.lua: lend_job_permit

-- Redis keeps the last args.max_open tool answers that the job has received, for a worker that adopts the job. That is
-- as many as a guest can be waiting for. If an older answer is needed, its call is repeated.
local function note_given(name)
    allow_when_full()
    local signals = key('signals', args.id)
    local place = 'given:' .. redis.call('HINCRBY', signals, 'given', 1) % args.max_open
    local old = redis.call('HGET', signals, place)
    if old and old ~= name then
        redis.call('HDEL', signals, old, signal_field(old, args.user))
    end
    redis.call('HSET', signals, place, name)
end

local answers = {}
for _, call in ipairs(args.calls) do
    local answer = signal('call:' .. call)
    if answer then
        table.insert(answers, answer)
        note_given('call:' .. call)
    end
end
lend_job_permit(#answers < #args.calls)
local may_rerun = may_rerun_unnoticed(read(key(args.session)))
return reply({ cancelled = signal('cancel') ~= false, may_rerun = may_rerun }, answers)
