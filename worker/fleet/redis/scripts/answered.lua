-- Notes the records whose replies the broker has: args.records, as [offset, time], and all below args.floor.
--
-- From prelude.lua: allow_when_full, args, key, reply
-- From records.lua: pin_name, range_from

local ranges = key('answered', args.log)

local function add_range(from, to)
    while true do
        local name, other_from, other_to = range_from(args.log, to)
        if not name or other_to < from then
            break
        end
        redis.call('ZREM', ranges, name)
        from, to = math.min(from, other_from), math.max(to, other_to)
    end
    redis.call('ZADD', ranges, from, string.format('%.0f:%.0f', from, to))
end

allow_when_full()
local newest = tonumber(redis.call('HGET', key('answered-until'), args.log) or -1)
for _, record in ipairs(args.records) do
    local offset, time = record[1], record[2]
    newest = math.max(newest, time)
    redis.call('HDEL', key('pins', args.log), pin_name(offset, time))
    if offset >= args.floor then
        add_range(offset, offset + 1)
    end
end
if args.floor > 0 then
    add_range(0, args.floor)
end
redis.call('HSET', key('answered-until'), args.log, newest)
return reply({ verdict = 'noted' })
