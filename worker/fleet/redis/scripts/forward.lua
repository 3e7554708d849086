-- For forwarded ports. With args.ticket, it uses up a ticket that a gateway left (common/view/view.lua), and says where
-- the connection goes. Otherwise args.open lists the sessions that have connections, as {session, sandbox, traffic,
-- traffic_at_ms}. That time is on the clock of args.sent_at_ms.
-- Either way, a session is not suspended for room for args.hold_ms.
--
-- From prelude.lua: allow_when_full, args, key, now, read, reply
-- From sessions.lua: note_activity
-- From snapshots.lua: note_change

allow_when_full()
if not args.ticket then
    for _, open in ipairs(args.open) do
        local session = read(key(open.session))
        if session.sandbox == open.sandbox and open.traffic then
            note_activity(open.session, session, args.hold_ms, true)
            note_change(open.session, session, now - (args.sent_at_ms - open.traffic_at_ms))
        elseif session.sandbox == open.sandbox then
            redis.call('HSET', key(open.session), 'forwarded_until', now + args.hold_ms)
        end
    end
    return reply({ verdict = 'noted' })
end

local packed = redis.call('GET', key('ticket', args.ticket))
redis.call('DEL', key('ticket', args.ticket))
local ticket = packed and cmsgpack.unpack(packed)
local session = ticket and ticket.v == 1 and read(key(ticket.session))
if not session or session.sandbox ~= ticket.sandbox then
    return reply({ verdict = 'unknown' })
end
note_activity(ticket.session, session, args.hold_ms, true)
note_change(ticket.session, session, now)
return reply({
    verdict = 'admitted',
    session = ticket.session,
    port = ticket.port,
    key = ticket.key,
    user = session.user or '',
    ref = session.ref,
    options = session.options,
})
