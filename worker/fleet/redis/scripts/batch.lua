-- Answers offers and finishes, in order. ARGV[1] has the arguments that they share. Each call follows, as
-- redis/job_calls.c writes it, with its blobs after it. The reply is a list of their replies.
--
-- routine.lua answers most calls. The others go to offer.lua or finish.lua, which `load_rules` holds as functions along
-- with the files that only they need. Defining all those costs more than a routine call does.
--
-- From prelude.lua: allow_when_full, args, begin_call, key
-- From routine.lua: routine_finish, routine_offer
-- luacheck: read globals load_rules

local PLACED = 16 -- The values that come before a call's map.
local shared_args = { __index = args }
local offer, finish

local replies, at = {}, 2
while ARGV[at] do
    local map_at, is_finish, blobs, log, offset, time, id, name, hash, caption, claimant, user, epoch, patience_ms,
    options, expires_at_ms, is_routine = cmsgpack.unpack_limit(ARGV[at], PLACED)
    is_routine = is_routine and #time < 16 -- Lua rounds a longer number, and pin_name() has it so.
    local result, pointer = blobs > 0 and ARGV[at + 1] or nil, blobs > 1 and ARGV[at + 2] or nil
    if at == 2 and ARGV[at + 1 + blobs] then
        -- This writes nothing, but a full Redis refuses it. Otherwise one call's writes would let all the later calls'
        -- through.
        redis.call('SET', key('nothing'), '', 'XX')
    elseif at == 2 and is_finish then
        allow_when_full()
    end

    local reply
    if is_routine and is_finish then
        reply = routine_finish(log, offset, time, id, name, hash, caption, claimant, epoch, result, pointer or result)
    elseif is_routine then
        reply = routine_offer(log, offset, time, id, name, hash, caption, claimant, user or '', patience_ms, options,
            expires_at_ms)
    end
    if not reply then
        local _, own = cmsgpack.unpack_one(ARGV[at], map_at)
        own.record.log, own.record.offset, own.record.time = log, tonumber(offset), tonumber(time)
        own.id, own.session, own.hash, own.caption, own.claimant, own.user = id, name, hash, caption, claimant, user
        own.epoch, own.patience_ms = tonumber(epoch), tonumber(patience_ms)
        own.options, own.expires_at_ms = options, tonumber(expires_at_ms)
        begin_call(setmetatable(own, shared_args))
        if not offer then
            offer, finish = load_rules()
        end
        reply = is_finish and finish({ [2] = result, [3] = pointer }) or offer()
    end
    replies[#replies + 1], at = reply, at + 1 + blobs
end
return replies
