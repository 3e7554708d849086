-- Suspends durable sessions that are idle, to make room. args.idle lists them as {session, sandbox}. The answer's `kept`
-- has the sandboxes of those that have no checkpoint or are no longer idle.
--
-- From prelude.lua: args, is_alive, key, read, reply
-- From state.lua: state_of
-- From sessions.lua: lose

if not is_alive(args.worker) then
    return reply({ verdict = 'fenced' })
end

local suspended, kept = {}, {}
for _, idle in ipairs(args.idle) do
    local session = read(key(idle.session))
    if session.sandbox == idle.sandbox and state_of(session) == 'idle' and session.durable and session.checkpoint then
        lose(idle.session, session, 'SessionIdle')
        table.insert(suspended, idle.session)
    elseif session.sandbox == idle.sandbox then -- Otherwise its destruction has been ordered already.
        table.insert(kept, idle.sandbox)
    end
end
return reply({ verdict = 'suspended', suspended = suspended, kept = kept })
