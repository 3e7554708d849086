/* redis.h over a real Redis of the simulation's own. A script differs only in how it gets the time and sends mail. */
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "tests/simulation/sim.h"
#include "worker/fleet/redis/job_calls.h"

#define OUTBOX "outbox"
#define INFO "info"

struct request {
    struct node *node;
    enum script script;
    struct bytes args[SCRIPT_MAX_WORDS];
    size_t count;
    redis_fn *done;
    void *arg;
    redisReply *reply;
    bool overtaken; /* Its caller has been told of an error, and yet it runs. */
};

struct letter {
    struct node *node;
    const char *channel;
    struct bytes message;
};

static char directory[] = "/tmp/sandfleet-sim-XXXXXX", hashes[SCRIPT_COUNT][41];
static pid_t server;
static redisContext *connection;
static redisReply *last_reply;

redisReply *redis_model_command(const char *format, ...) {
    va_list args;
    va_start(args, format);
    freeReplyObject(last_reply);
    last_reply = must(redisvCommand(connection, format, args));
    va_end(args);
    if (last_reply->type == REDIS_REPLY_ERROR) {
        (void)fprintf(stderr, "%s: %s\n", format, last_reply->str);
        abort();
    }
    return last_reply;
}

static void replace(char **text, const char *old, const char *new) {
    char *at = strstr(*text, old);
    if (!at)
        return;
    char *changed = text_format("%.*s%s%s", (int)(at - *text), *text, new, at + strlen(old));
    free(*text);
    *text = changed;
}

void redis_model_start(void) {
    scoped_text char *path = text_format("%s/socket", (char *)must(mkdtemp(directory)));
    server = fork();
    if (!server) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execlp("redis-server", "redis-server", "--port", "0", "--unixsocket", path, "--save", "", "--dir", directory,
               "--logfile", "/dev/null", NULL);
        perror("redis-server");
        _exit(1);
    }
    for (int tries = 0; (connection = must(redisConnectUnix(path)))->err; tries++) {
        redisFree(connection);
        if (tries == 3000 || waitpid(server, NULL, WNOHANG))
            abort();
        usleep(10000);
    }
    unlink(path);
    for (enum script script = 0; script < SCRIPT_COUNT; script++) {
        scoped_text char *source = script_source(script);
        replace(&source, "redis.call('TIME')", "KEYS");
        replace(&source, "redis.pcall('INFO', 'replication')", "redis.call('GET', '" INFO "')");
        replace(&source, "redis.call('PUBLISH'", "redis.call('RPUSH', '" OUTBOX "'");
        memcpy(hashes[script], redis_model_command("SCRIPT LOAD %s", source)->str, 40);
    }
}

void redis_model_stop(void) {
    freeReplyObject(last_reply);
    redisFree(connection);
    kill(server, SIGKILL);
    waitpid(server, NULL, 0);
    rmdir(directory);
}

static void set_replication_id(void) {
    redis_model_command("SET " INFO " master_replid:%d EX 86400", sim.rollbacks);
}

void redis_model_reset(void) {
    redis_model_command("FLUSHALL");
    set_replication_id();
}

/* Database 1 is the replica, and after a failover the old primary. */
void redis_model_snapshot(void) {
    redis_model_command("EVAL %s 0", "redis.call('SELECT', 1) redis.call('FLUSHDB')");
    redis_model_command("EVAL %s 0", "for _, key in ipairs(redis.call('KEYS', '*')) do "
                                     "redis.call('COPY', key, key, 'DB', 1, 'REPLACE') end");
}

void redis_model_roll_back(void) {
    redis_model_command("SWAPDB 0 1");
    set_replication_id();
}

void redis_model_expire_results(void) {
    redis_model_command("EVAL %s 0",
                        "for _, key in ipairs(redis.call('KEYS', '" NAMESPACE ":job:*')) do "
                        "if redis.call('HEXISTS', key, 'result') == 1 then redis.call('DEL', key) end end");
}

void redis_model_set_full(bool full) {
    redis_model_command("CONFIG SET maxmemory %d", full);
    sim.redis_full = full;
}

static struct bytes copy_bytes(struct bytes bytes) {
    return (struct bytes){memcpy(sim_allocate(bytes.len + 1), bytes.data, bytes.len), bytes.len};
}

static bool is_connected(const struct node *node) {
    return sim.now_ms >= node->redis_cut_until_ms &&
           (sim.now_ms >= sim.redis_down_until_ms || node == sim.on_old_primary);
}

bool redis_is_up(const struct redis *redis, size_t tenant) {
    const struct node *node = (const struct node *)redis;
    return !node->dead && is_connected(node);
}

static void deliver_letter(void *arg) {
    struct letter *letter = arg;
    if (!letter->node->dead && is_connected(letter->node))
        fleet_mail(letter->node->fleet, letter->channel, letter->message);
}

static void post(const char *channel, struct bytes message) {
    scoped_json json_t *decoded = codec_decode(ENCODING_MSGPACK, message.data, message.len, &(struct error){0});
    sim.records_mailed += value_has_text(decoded, "type", "job");
    const char *recipient = channel + strlen(NAMESPACE ":mail");
    for (struct node *node = sim.nodes; node < sim.nodes + sim.node_count; node++) {
        if ((*recipient && strcmp(recipient + 1, node->id) != 0) || (has(LOST_MAIL) && sim_chance(50)))
            continue;
        struct letter *letter = sim_allocate(sizeof *letter);
        *letter = (struct letter){node, copy_bytes((struct bytes){channel, strlen(channel)}).data, copy_bytes(message)};
        sim_after(sim_latency_ms(), node, deliver_letter, letter);
    }
}

void redis_publish(struct redis *redis, size_t tenant, const char *channel, struct bytes message) {
    if (redis_is_up(redis, tenant))
        post(channel, message);
}

static json_t *decode(struct bytes bytes) {
    return codec_decode(ENCODING_MSGPACK, bytes.data, bytes.len, &(struct error){0});
}

/* An offer's or a finish's values, of which the checks need these. See job_calls.c. */
enum { CALL_LOG = 2, CALL_ID = 5, CALL_IS_ROUTINE = 15, CALL_MAP, CALL_SIZE };
static const char call_header[] = {(char)0xdc, 0, CALL_SIZE}; /* It makes a list of them. */

static json_t *decode_call(const struct request *request) {
    scoped_buffer struct buffer list = {0};
    buffer_append(&list, call_header, sizeof call_header);
    buffer_append(&list, request->args[1].data, request->args[1].len);
    return must(decode((struct bytes){list.data, list.len}));
}

static json_t *decode_args(const struct request *request) {
    json_t *args = decode(request->args[0]);
    scoped_json json_t *call = script_is_batched(request->script) ? decode_call(request) : NULL;
    if (call) {
        json_object_update(args, json_array_get(call, CALL_MAP));
        json_object_set(args, "id", json_array_get(call, CALL_ID));
        json_object_set(json_object_get(args, "record"), "log", json_array_get(call, CALL_LOG));
    }
    return args;
}

static void inspect(const struct request *request) {
    const redisReply *reply = request->reply;
    if (reply->type == REDIS_REPLY_ERROR) {
        bool may_refuse = request->script == SCRIPT_OFFER || request->script == SCRIPT_CONCURRENT ||
                          request->script == SCRIPT_REGISTER;
        if (!sim.redis_full || !may_refuse || !strstr(reply->str, "OOM"))
            sim_violation("script %d failed: %s", request->script, reply->str);
        return;
    }
    if (request->script != SCRIPT_OFFER && request->script != SCRIPT_HEARTBEAT && !sim_verbose && !loses_writes())
        return;
    scoped_json json_t *args = decode_args(request);
    scoped_json json_t *answer = script_answer(reply);
    if (sim_verbose && (request->script != SCRIPT_HEARTBEAT || json_array_size(value_get(answer, "dead")))) {
        scoped_text char *text = json_dumps(answer, JSON_COMPACT);
        const char *id = value_get_text(args, "id");
        sim_trace("%s script %d %s -> %s", value_get_text(args, "worker"), request->script, id ? id : "", text);
    }
    if (request->node != sim.on_old_primary)
        check_verdict(request->script, args, answer);
    const redisReply *blob =
        reply->elements > 1 && value_has_text(answer, "verdict", "result") ? reply->element[1] : NULL;
    scoped_json json_t *result = blob ? decode((struct bytes){blob->str, blob->len}) : NULL;
    rollback_note_verdict(request->script, args, answer, result);
}

static redisReply *run_script(const struct request *request) {
    char seconds[24], micros[24];
    (void)snprintf(seconds, sizeof seconds, "%lld", (long long)(sim.now_ms / 1000));
    (void)snprintf(micros, sizeof micros, "%lld", (long long)(sim.now_ms % 1000 * 1000));
    const char *argv[5 + SCRIPT_MAX_WORDS] = {"EVALSHA", hashes[request->script], "2", seconds, micros};
    size_t lengths[COUNT_OF(argv)];
    for (size_t i = 0; i < 5; i++)
        lengths[i] = strlen(argv[i]);
    for (size_t i = 0; i < request->count; i++) {
        argv[5 + i] = request->args[i].data;
        lengths[5 + i] = request->args[i].len;
    }
    redisReply *reply = must(redisCommandArgv(connection, 5 + (int)request->count, argv, lengths));
    if (!script_is_batched(request->script) || reply->type == REDIS_REPLY_ERROR)
        return reply;
    redisReply *only = reply->element[0];
    reply->element[0] = NULL;
    freeReplyObject(reply);
    return only;
}

static redisReply *run_checked(const struct request *request) {
    scoped_json json_t *call = decode_call(request);
    bool is_checked = json_is_true(json_array_get(call, CALL_IS_ROUTINE)) && routine_check_begin();
    redisReply *reply = run_script(request);
    if (!is_checked || !job_call_was_routine(reply))
        return reply;
    scoped_buffer struct buffer list = {0};
    json_array_set_new(call, CALL_IS_ROUTINE, json_false());
    codec_encode(ENCODING_MSGPACK, call, &list);
    struct request full = *request;
    full.args[1] = (struct bytes){list.data + sizeof call_header, list.len - sizeof call_header};
    redis_model_command("SELECT " ROUTINE_COPY);
    redisReply *full_reply = run_script(&full);
    redis_model_command("SELECT 0");
    scoped_json json_t *routine_answer = script_answer(reply);
    scoped_json json_t *full_answer = script_answer(full_reply);
    routine_check_end(routine_answer, full_answer);
    freeReplyObject(full_reply);
    return reply;
}

static void evaluate(struct request *request) {
    bool on_old_primary = request->node == sim.on_old_primary;
    if (on_old_primary)
        redis_model_command("SELECT 1");
    request->reply = script_is_batched(request->script) && !on_old_primary ? run_checked(request) : run_script(request);
    inspect(request);
    const redisReply *mail = request->script == SCRIPT_CONTROL ? redis_model_command("LPOP " OUTBOX " 2") : NULL;
    if (mail && mail->type == REDIS_REPLY_ARRAY)
        post(mail->element[0]->str, (struct bytes){mail->element[1]->str, mail->element[1]->len});
    if (on_old_primary)
        redis_model_command("SELECT 0");
}

static void answer(void *arg) {
    struct request *request = arg;
    redisReply *reply = request->reply;
    request->reply = NULL;
    if (!reply || !redis_is_up((struct redis *)request->node, 0))
        request->done(request->arg, NULL, sim_error(ERROR_TRANSIENT));
    else if (reply->type == REDIS_REPLY_ERROR)
        request->done(request->arg, NULL, sim_error(ERROR_FULL));
    else
        request->done(request->arg, reply, NULL);
    freeReplyObject(reply);
}

static int64_t in_order(int64_t *last_at_ms) {
    int64_t at_ms = sim.now_ms + sim_latency_ms();
    *last_at_ms = at_ms > *last_at_ms ? at_ms : *last_at_ms;
    return *last_at_ms - sim.now_ms;
}

static void arrive(void *arg) {
    struct request *request = arg;
    struct node *node = request->node;
    if (request->overtaken ? sim.now_ms >= sim.redis_down_until_ms && !sim.over : is_connected(node))
        evaluate(request);
    if (request->overtaken) {
        freeReplyObject(request->reply);
        return;
    }
    if (!request->reply && sim_chance(30)) {
        struct request *late = memcpy(sim_allocate(sizeof *late), request, sizeof *late);
        late->overtaken = true;
        sim_after(node->redis_cut_until_ms - sim.now_ms + sim_between(0, 300), NULL, arrive, late);
    }
    sim_after(in_order(&node->reply_at_ms), node, answer, request);
}

void redis_eval(struct redis *redis, size_t tenant, const struct script_words *words, redis_fn *done, void *arg) {
    struct node *node = (struct node *)redis;
    struct request *request = sim_allocate(sizeof *request);
    *request = (struct request){.node = node, .script = words->script, .count = words->count, .done = done, .arg = arg};
    for (size_t i = 0; i < words->count; i++)
        request->args[i] = copy_bytes(words->words[i]);
    if (words->script == SCRIPT_OFFER) {
        scoped_json json_t *offer = decode_args(request);
        check_offer(node, offer);
    }
    if (redis_is_up(redis, tenant))
        sim_after(in_order(&node->request_at_ms), NULL, arrive, request);
    else
        sim_after(1, node, answer, request);
}
