-- Suspends idle durable sessions, to make room. args.idle lists them as {session, sandbox}. The answer's
-- `suspended` names the sessions that it suspends. `kept` lists the sandboxes of sessions that have no checkpoint, hold
-- state that their checkpoint lacks, or are no longer idle. A session whose checkpoint may be out of date is in neither
-- list, so the caller asks again.
--
-- From prelude.lua: args, is_alive, key, read, reply
-- From state.lua: state_of
-- From sessions.lua: has_live_state, lose, suspend_after_snapshot
-- From eras.lua: current_era, is_checked

if not is_alive(args.worker) then
    return reply({ verdict = 'fenced' })
end

local era, surveying = current_era()
local suspended, kept = {}, {}
for _, idle in ipairs(args.idle) do
    local session = read(key(idle.session))
    if session.sandbox == idle.sandbox and state_of(session) == 'idle' and session.durable and session.checkpoint
        and not has_live_state(session) then
        if is_checked(era, session.site, session.sandbox) then
            if not suspend_after_snapshot(idle.session, session) then
                lose(idle.session, session, 'SessionIdle')
            end
            if not session.idle_since then -- Otherwise the caller has been told before.
                table.insert(suspended, idle.session)
            end
        end
    elseif session.sandbox == idle.sandbox and not surveying then -- Otherwise it is being destroyed, or is in doubt.
        table.insert(kept, idle.sandbox)
    end
end
return reply({ verdict = 'suspended', suspended = suspended, kept = kept })
