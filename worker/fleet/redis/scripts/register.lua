-- Makes a sandbox known before it is created, so that the sweep spares it for as long as the caller lives.
--
-- From prelude.lua: args, is_alive, key, reply

if not is_alive(args.worker) then
    return reply({ verdict = 'fenced' })
end
redis.call('SADD', key('spares', args.worker), args.sandbox)
return reply({ verdict = 'registered' })
