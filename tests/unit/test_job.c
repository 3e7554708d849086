/* Jobs, the operator's policy and replies. JSON here is written with ' for ". */
#include <string.h>

#include "common/base/memory.h"
#include "common/wire/job/paths.h"
#include "common/wire/job/rules.h"
#include "common/wire/policy.h"
#include "common/wire/reply.h"
#include "tests/unit/check.h"
#include "tests/unit/dice.h"

static struct job job;
static struct settings settings;
static struct error err;

static json_t *parse(const char *quoted) {
    scoped_text char *text = text_copy(quoted);
    for (char *at = text; (at = strchr(at, '\''));)
        *at = '"';
    return must(json_loads(text, JSON_ALLOW_NUL, NULL));
}

static enum job_reading read_value(const json_t *value, enum encoding encoding) {
    scoped_buffer struct buffer bytes = {0};
    codec_encode(encoding, value, &bytes);
    struct job_source source = {"ns", value_get(value, "target") != NULL, "s", bytes.data, 1, bytes.len};
    job_clear(&job);
    return job_read(&job, &source, &err);
}

/* Reads a job with these fields and the id "j", under the key "s". Both encodings must agree. */
static enum job_reading read_fields(const char *fields) {
    scoped_text char *text = text_format("{'id':'j',%s}", fields);
    scoped_json json_t *value = parse(text);
    enum job_reading packed = read_value(value, ENCODING_MSGPACK);
    struct job first = job;
    assert_int_equal(read_value(value, ENCODING_JSON), packed);
    assert_string_equal(job.hash, first.hash);
    return packed;
}

static void assert_valid(const char *fields) {
    if (read_fields(fields) != JOB_VALID)
        fail_msg("%s: %s", fields, err.message);
}

static void assert_is(const json_t *value, const char *expected) {
    scoped_json json_t *wanted = parse(expected);
    if (!json_equal(value, wanted))
        fail_msg("%s is not %s", json_dumps(value, JSON_COMPACT), expected);
}

static void a_job_is_brought_to_normal_form(void **state) {
    assert_valid("'id':7,'user':1.7e12,'code':'1','language':'SH','stdin':null,'timeout_s':2,'if_lost':'restart',"
                 "'expires_at':'1970-01-01T00:00:01Z','sandbox':{'allowed_imports':['b','a','b'],'disk_mb':5.0},"
                 "'files':[{'path':'/workspace/a/../b//./c','text':'','mode':'0755'}]");
    assert_is(job.body, "{'id':'7','user':'1700000000000','op':'execute','code':'1','language':'bash','timeout_s':2.0,"
                        "'if_lost':'restart','expires_at':'1970-01-01T00:00:01Z',"
                        "'sandbox':{'allowed_imports':['a','b'],'disk_mb':5},"
                        "'files':[{'path':'/workspace/b/c','text':'','mode':493}]}");
    assert_true(job.timeout_ms == 2000 && job.expires_at_ms == 1000 && job.restart_if_lost);
}

static void a_rejection_names_the_field_and_the_limit(void **state) {
    static const char *const cases[][2] = {
        {"'op':'execute'", "code: required by op execute"},
        {"'code':1", "code: must be text, not an integer"},
        {"'code':'\\u0000'", "code: must not hold a NUL"},
        {"'code':'','timeout':5", "timeout: unknown field; did you mean timeout_s?"},
        {"'code':'','memory_mb':5", "memory_mb: unknown field; did you mean sandbox.memory_mb?"},
        {"'code':'','zzz':null", "zzz: unknown field"},
        {"'new':1,'v':2", "v: unsupported protocol version; this worker speaks version 1"},
        {"'code':'','argv':['x']", "argv: not a field of op execute"},
        {"'code':'','timeout_s':0", "timeout_s: must be at least 0.001, not 0"},
        {"'code':'','sandbox':{'disk_mb':1.5}", "sandbox.disk_mb: must be a whole number, not 1.5"},
        {"'code':'','env':{'A':1}", "env.A: must be text, not an integer"},
        {"'code':'','continues':true", "continues: needs a session"},
        {"'code':'','session':'t'", "session: the record's key must be \"t\", but is another"},
        {"'code':'','session':'a\\u0085'", "session: must not hold a control character"},
        {"'code':'','reply_to':'ns.repliesx'", "reply_to: must be ns.replies or begin with \"ns.replies.\""},
        {"'op':'invoke','code':'','language':'r'", "language: must be one of python, javascript, not \"r\""},
        {"'op':'fork','session':'s','into':[1,'1']", "into: must not repeat a name"},
        {"'op':'fork','session':'s','into':['t','s']", "into[1]: must not be the session itself"},
        {"'op':'close'", "session: required by op close"},
        {"'op':'write_files','files':[{'path':'a'}]", "files[0]: must have exactly one of text, data and uri"},
        {"'op':'write_files','files':[{'path':'a/../../b','text':''}]",
         "files[0].path: must stay inside the folder that it starts from, which \"a/../../b\" leaves"},
        {"'op':'read_file','session':'s','path':'~/'", "path: must name something inside ~, not that folder itself"},
        {"'op':'spawn','session':'s','argv':['sh'],'terminal':{'rows':0,'columns':80}",
         "terminal.rows: must be at least 1, not 0"},
        {"'code':'1','stdin':'','stdin_path':'a'", "stdin_path: must not come with stdin"},
        {"'code':'1','sandbox':{'workdir':'testbed'}", "sandbox.workdir: must be an absolute path"},
        {"'op':'delete_file','session':'s','path':'a/..'",
         "path: must name something inside /workspace, not the workspace itself"},
        {"'op':'tool_result','target':'t','call':1,'value':1,'error':'x'", "error: must not come with a value"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_int_equal(read_fields(cases[i][0]), JOB_REJECTED);
        assert_string_equal(err.message, cases[i][1]);
    }
}

static void a_rejected_job_keeps_only_the_valid_part_of_its_envelope(void **state) {
    assert_int_equal(read_fields("'op':'x','code':'1','session':5,'user':[],'reply_to':'other','meta':{'a':1}"),
                     JOB_REJECTED);
    assert_is(job.body, "{'id':'j','session':'5','meta':{'a':1}}");
    assert_int_equal(read_fields("'id':''"), JOB_UNREADABLE);
    assert_int_equal(read_fields("'id':1.5"), JOB_UNREADABLE);
    assert_int_equal(read_fields("'id':null"), JOB_UNREADABLE);
}

static void the_hash_covers_the_content_and_nothing_else(void **state) {
    /* Redis holds hashes across an upgrade, so this one must never change. */
    static const char hash[] = "be73ea395cdffbb51b5e2ece8a93846203aa0b81c752ce3ea8f33ad28b467c67";
    static const char *const same[] = {
        "'code':'1','globals':{'a':[1,2.5],'b':null}",
        "'globals':{'b':null,'a':[1,2.5]},'code':'1','v':1,'op':'execute','language':'py','stream':false,"
        "'if_lost':'fail','user':null,'meta':{'x':1},'reply_to':'ns.replies.a','expires_at':'2030-01-01T00:00:00Z'",
    };
    static const char *const different[] = {
        "'code':'2','globals':{'a':[1,2.5],'b':null}",          "'code':'1','globals':{'a':[1,2.5]}",
        "'code':'1','globals':{'a':[1.0,2.5],'b':null}",        "'code':'1','globals':{'a':[[1],2.5],'b':null}",
        "'code':'1','globals':{'a':[1,2.5],'b':null,'meta':1}",
    };
    for (size_t i = 0; i < COUNT_OF(same); i++) {
        assert_valid(same[i]);
        assert_string_equal(job.hash, hash);
    }
    for (size_t i = 0; i < COUNT_OF(different); i++) {
        assert_valid(different[i]);
        assert_string_not_equal(job.hash, hash);
    }
}

static void a_path_is_accepted_exactly_when_it_stays_inside(void **state) {
    static const char *const parts[] = {"a", "..", ".", "", "...", "..a"};
    struct dice dice = {8};
    for (int round = 0; round < 3000; round++) {
        scoped_buffer struct buffer path = {0};
        buffer_printf(&path, "%s", round % 2 ? "." : "/.");
        int depth = 0;
        bool left = false;
        for (size_t count = dice_below(&dice, 7); count; count--) {
            size_t part = dice_below(&dice, COUNT_OF(parts));
            buffer_printf(&path, "/%s", parts[part]);
            depth += part == 1 ? -1 : part != 2 && part != 3;
            left |= depth < 0;
        }
        scoped_text char *fields = text_format("'op':'list_files','session':'s','path':'%s'", path.data);
        assert_int_equal(read_fields(fields), left ? JOB_REJECTED : JOB_VALID);
        if (left)
            continue;
        const char *normal = value_get_text(job.body, "path");
        int found = strcmp(normal, ".") != 0 && strcmp(normal, "/") != 0;
        for (normal++; *normal; normal++)
            found += *normal == '/';
        assert_int_equal(found, depth);
    }
}

static void a_path_keeps_the_folder_that_it_starts_from(void **state) {
    static const struct {
        const char *given, *normal, *relative;
        int level;
    } paths[] = {
        {"/workspace//a/", "/workspace/a", "a", 1},
        {"/workspace", "/workspace", ".", 1},
        {"/workspacex", "/workspacex", "/workspacex", 2},
        {"/workspace/../tmp/a", "/tmp/a", "/tmp/a", 2},
        {"~/a/../b", "~/b", "~/b", 2},
        {"./~/a", "./~/a", "./~/a", 1},
        {"/workspace/~", "/workspace/~", "./~", 1},
        {"~a", "~a", "~a", 1},
    };
    for (size_t i = 0; i < COUNT_OF(paths); i++) {
        scoped_text char *fields = text_format("'op':'list_files','session':'s','path':'%s'", paths[i].given);
        assert_valid(fields);
        scoped_json json_t *relative = job_paths_made_relative(job.body);
        assert_string_equal(value_get_text(job.body, "path"), paths[i].normal);
        assert_string_equal(value_get_text(relative, "path"), paths[i].relative);
        assert_int_equal(job_level(&job), paths[i].level);
    }
}

/* Whatever is accepted must fit in a frame, and whatever is echoed in a reply. */
static void no_depth_makes_a_frame_or_a_reply_unreadable(void **state) {
    static const char *const fields[] = {"meta", "globals"};
    for (size_t round = 0; round < 4; round++) {
        scoped_json json_t *value = value_pack("{ssss}", "id", "j", "code", "");
        json_t *innermost = value;
        for (int depth = 1; depth <= CODEC_MAX_DEPTH + 1; depth++) {
            json_object_set_new(innermost, fields[round / 2], json_object());
            innermost = json_object_get(innermost, fields[round / 2]);
            enum encoding encoding = round % 2 ? ENCODING_JSON : ENCODING_MSGPACK;
            assert_int_equal(read_value(value, encoding), depth <= DATA_MAX_DEPTH ? JOB_VALID : JOB_REJECTED);
            scoped_json json_t *result = result_failure("rejected", "InvalidJob", "");
            scoped_buffer struct buffer reply = {0};
            reply_encode_result(&job, result, &reply);
            scoped_json json_t *back = codec_decode(encoding, reply.data, reply.len, &err);
            assert_non_null(back);
        }
    }
}

static void assert_policy(const char *fields, const char *refusal) {
    scoped_text char *all = text_format("'code':'',%s", fields);
    assert_valid(all);
    assert_int_equal(policy_check(&settings, &job, &err), refusal ? -1 : 0);
    if (refusal)
        assert_string_equal(err.message, refusal);
}

static void the_operators_caps_and_lists_hold(void **state) {
    assert_policy("'timeout_s':3600,'sandbox':{'memory_mb':16384,'network':false,'image':'" DEFAULT_IMAGE "'}", NULL);
    assert_policy("'timeout_s':3600.5", "timeout_s: 3600.5 is above this fleet's limit of 3600");
    assert_policy("'sandbox':{'memory_mb':16385}", "sandbox.memory_mb: 16385 is above this fleet's limit of 16384");
    assert_policy("'sandbox':{'network':true}", "sandbox.network: not allowed on this fleet (--allow-network)");
    assert_policy("'sandbox':{'backend':'bwrap'}", "sandbox.backend: \"bwrap\" is not allowed; this fleet has docker");
    assert_policy("'sandbox':{'image':'x'}", "sandbox.image: \"x\" is not allowed; this fleet has " DEFAULT_IMAGE);
    text_list_add(&settings.allowed_backends, "bwrap", 5);
    text_list_add(&settings.allowed_images, "x", 1);
    assert_policy("'sandbox':{'image':'x'}", NULL);
    assert_policy("'sandbox':{'backend':'bwrap','image':'/'}",
                  "sandbox.image: \"/\" is not allowed; this fleet has host, x");
    assert_policy("'sandbox':{'backend':'bwrap','image':'x'}",
                  "sandbox.image: \"x\" is not an image for backend bwrap");
}

static void stated_options_go_over_the_defaults(void **state) {
    assert_valid("'code':'','sandbox':{'backend':'bwrap','cpus':2,'allowed_imports':[]}");
    scoped_json json_t *options = policy_options(&settings, job.sandbox);
    assert_is(options, "{'backend':'bwrap','image':'host','memory_mb':1024,'cpus':2.0,'disk_mb':512,"
                       "'max_processes':256,'subprocesses':true,'network':false,'idle_timeout_s':900.0,"
                       "'durable':false,'allowed_imports':[],'filesystem':true}");
}

static void hosts_are_normalised_and_must_be_covered(void **state) {
    assert_policy("'sandbox':{'hosts':['a.test']}",
                  "sandbox.hosts: \"a.test\" is not allowed on this fleet (--allowed-hosts: none)");
    text_list_add(&settings.allowed_hosts, "*.test", 6);
    assert_policy("'sandbox':{'hosts':['a.test:22']}",
                  "sandbox.hosts: \"a.test:22\" is not allowed on this fleet (--allowed-hosts: *.test)");
    settings.caps.network = settings.defaults.network = true;
    assert_policy("'sandbox':{'hosts':['a.test'],'network':true}",
                  "sandbox.hosts: must not come with network, which reaches any host");
    assert_policy("'sandbox':{'hosts':['b.test:443','*.A.test.','B.test:443']}", NULL);
    scoped_json json_t *options = policy_options(&settings, job.sandbox);
    assert_is(value_get(options, "hosts"), "['*.a.test','b.test:443']");
    assert_false(value_get_flag(options, "network"));

    settings.caps.network = settings.defaults.network = false;
    text_list_add(&settings.hosts, "B.test", 6);
    text_list_add(&settings.hosts, "a.test", 6);
    scoped_json json_t *usual = policy_options(&settings, NULL);
    assert_is(value_get(usual, "hosts"), "['a.test','b.test']");
    assert_policy("'sandbox':{'hosts':[]}", NULL);
    scoped_json json_t *closed = policy_options(&settings, job.sandbox);
    assert_null(value_get(closed, "hosts"));
    text_list_free(&settings.hosts);
}

static void a_reply_has_every_field_and_the_records_own_envelope(void **state) {
    assert_valid("'code':'','session':'s','meta':{'m':1}");
    scoped_json json_t *result = parse("{'id':'stored','status':'ok','stdout':'hi','value':[],'metrics':{'cpu_ms':2}}");
    scoped_json json_t *event = parse("{'type':'stdout','seq':1,'text':'hi'}");
    scoped_buffer struct buffer reply = {0}, news = {0};
    reply_encode_result(&job, result, &reply);
    reply_encode_event(&job, event, &news);
    scoped_json json_t *back = json_loads(reply.data, 0, NULL), *heard = json_loads(news.data, 0, NULL);
    assert_is(back, "{'v':1,'type':'result','id':'j','session':'s','meta':{'m':1},'status':'ok','stdout':'hi',"
                    "'stderr':'','stdout_bytes':2,'stderr_bytes':0,'exit_code':null,'execution_time':0.0,'value':[],"
                    "'error':null,'artifacts':[],'session_state':null,'interpreter_lost':false,"
                    "'metrics':{'queued_ms':null,'cpu_ms':2,'peak_memory_mb':null},'ran_on':{'worker':null,"
                    "'backend':null,'image':null,'sandbox':null,'interpreter':null,'attempt':0}}");
    assert_is(heard, "{'v':1,'type':'stdout','id':'j','session':'s','meta':{'m':1},'seq':1,'text':'hi'}");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_job_is_brought_to_normal_form),
        cmocka_unit_test(a_rejection_names_the_field_and_the_limit),
        cmocka_unit_test(a_rejected_job_keeps_only_the_valid_part_of_its_envelope),
        cmocka_unit_test(the_hash_covers_the_content_and_nothing_else),
        cmocka_unit_test(a_path_is_accepted_exactly_when_it_stays_inside),
        cmocka_unit_test(a_path_keeps_the_folder_that_it_starts_from),
        cmocka_unit_test(no_depth_makes_a_frame_or_a_reply_unreadable),
        cmocka_unit_test(the_operators_caps_and_lists_hold),
        cmocka_unit_test(stated_options_go_over_the_defaults),
        cmocka_unit_test(hosts_are_normalised_and_must_be_covered),
        cmocka_unit_test(a_reply_has_every_field_and_the_records_own_envelope),
    };
    settings_init(&settings);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
