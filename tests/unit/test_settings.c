/* Reading settings from flags and variables. */
#include <string.h>
#include <sys/mman.h>

#include "common/base/memory.h"
#include "common/base/settings.h"
#include "tests/unit/check.h"
#include "tests/unit/dice.h"

static struct settings settings;
static struct command_line line;
static struct error err;

static int read_as(enum command command, char *const *argv) {
    int argc = 0;
    while (argv[argc])
        argc++;
    settings_free(&settings);
    command_line_free(&line);
    line.command = command;
    return settings_read(&settings, &line, argc, argv, &err);
}

#define READ(...) read_as(COMMAND_WORKER, (char *const[]){__VA_ARGS__, NULL})

static void assert_refused(int status, const char *message) {
    assert_int_equal(status, -1);
    assert_string_equal(err.message, message);
}

static int start_over(void **state) {
    settings_free(&settings);
    command_line_free(&line);
    line = (struct command_line){0};
    return clearenv();
}

static void the_defaults_are_the_protocols(void **state) {
    setenv("HOME", "/home/x", 1);
    assert_int_equal(READ(NULL), 0);
    assert_string_equal(settings.namespaces.items[0], "sandfleet");
    assert_string_equal(settings.store, "/home/x/.cache/sandfleet/store");
    assert_int_equal(settings.defaults.timeout_ms, 60000);
    assert_int_equal(settings.defaults.idle_timeout_ms, 900000);
    assert_int_equal(settings.defaults.memory_mb, 1024);
    assert_int_equal(settings.defaults.disk_mb, 512);
    assert_int_equal(settings.defaults.max_processes, 256);
    assert_int_equal(settings.result_ttl_ms, 3600000);
    assert_true(settings.defaults.subprocesses && !settings.defaults.network && !settings.backend_stated);
}

static void a_flag_beats_a_variable_which_beats_its_alias(void **state) {
    setenv("SANDBOX_POOL_SIZE", "1", 1);
    assert_int_equal(READ(NULL), 0);
    assert_int_equal(settings.pool_size, 1);
    setenv("SANDFLEET_POOL_SIZE", "2", 1);
    assert_int_equal(READ(NULL), 0);
    assert_int_equal(settings.pool_size, 2);
    setenv("SANDFLEET_POOL_SIZE", "nonsense", 1);
    assert_int_equal(READ("--pool-size=9", "--pool-size", "3"), 0);
    assert_int_equal(settings.pool_size, 3);
    assert_refused(READ(NULL), "SANDFLEET_POOL_SIZE: expected a whole number, not \"nonsense\"");
}

static void the_sandbox_variables_keep_their_units(void **state) {
    setenv("SANDBOX_MEMORY_LIMIT", "262144", 1);
    setenv("SANDBOX_CPU_QUOTA", "0.5", 1);
    setenv("SANDBOX_TIMEOUT_SECONDS", "30", 1);
    setenv("SANDBOX_ALLOW_NETWORK", "True", 1);
    assert_int_equal(READ(NULL), 0);
    assert_int_equal(settings.defaults.memory_mb, 256);
    assert_true(settings.defaults.cpus == 0.5);
    assert_int_equal(settings.defaults.timeout_ms, 30000);
    assert_true(settings.defaults.network && settings.caps.network);
    setenv("SANDBOX_MEMORY_LIMIT", "512", 1);
    assert_refused(READ(NULL), "SANDBOX_MEMORY_LIMIT: expected at least 16384 kilobytes, not \"512\"");
}

static void a_bad_value_is_refused_by_name(void **state) {
    assert_refused(READ("--nope"), "unknown flag --nope; see --help");
    assert_refused(READ("--brokers"), "--brokers needs a value");
    assert_refused(READ("--brokers", "--redis=x"), "--brokers needs a value");
    assert_refused(READ("--concurrency=0"), "--concurrency: expected at least 1, not \"0\"");
    assert_refused(READ("--concurrency=1.5"), "--concurrency: expected a whole number, not \"1.5\"");
    assert_refused(READ("--cpus=nan"), "--cpus: expected a number, not \"nan\"");
    assert_refused(READ("--lease=10ms"), "--lease: expected at least 500ms, not \"10ms\"");
    assert_refused(READ("--backend=vm"), "--backend: expected docker|bwrap|e2b|kubernetes|gvisor, not \"vm\"");
    assert_refused(READ("--namespace=A"), "--namespace: expected 1 to 32 of a-z, 0-9 and -, not \"A\"");
    assert_refused(READ("--namespace=,"), "--namespace names no namespace");
    assert_refused(READ("--listen=x:70000"), "--listen: expected HOST:PORT, not \"x:70000\"");
    assert_refused(READ("--image=\xFF"), "--image: expected UTF-8 text");
    assert_refused(READ("--replication=0"), "--replication: expected -1 or at least 1");
    assert_refused(read_as(COMMAND_RUN, (char *const[]){"--namespace=a,b", NULL}),
                   "--namespace: this command takes one namespace");
    assert_refused(read_as(COMMAND_RECORD, (char *const[]){"--pool-size=1", NULL}),
                   "--pool-size does not apply to this command");
}

static void a_secret_is_never_quoted(void **state) {
    assert_refused(READ("-X", "hunter2"), "-X: expected name=value");
    assert_refused(READ("--store=ftp://me:hunter2@x"), "--store: expected a directory or s3://BUCKET[/PREFIX]");
    assert_refused(READ("--rediss=hunter2"), "unknown flag --rediss; see --help");
    assert_refused(READ("hunter2"), "argument 1 is one too many; see --help");
}

static void a_default_and_its_cap_give_way_unless_both_are_set(void **state) {
    assert_int_equal(READ("--memory-mb-cap=100", "--timeout=2h"), 0);
    assert_int_equal(settings.defaults.memory_mb, 100);
    assert_int_equal(settings.caps.timeout_ms, 7200000);
    assert_refused(READ("--cpus=4", "--cpus-cap=2"), "--cpus is more than --cpus-cap allows");
    assert_refused(READ("--network", "--allow-network", "false"), "--network is more than --allow-network allows");
}

static void kafka_properties_add_up_from_all_three_places(void **state) {
    static const char text[] = "\xEF\xBB\xBF# comment\r\n\r\nb = x;y=z \r\n";
    scoped_fd int file = memfd_create("properties", MFD_CLOEXEC);
    assert_int_equal(write(file, text, strlen(text)), strlen(text));
    scoped_text char *flag = text_format("--kafka-options-file=/proc/self/fd/%d", file);
    setenv("SANDFLEET_KAFKA_OPTIONS", "a=1; b=2", 1);
    assert_int_equal(READ("-Xc=3,4", flag), 0);
    static const char *const expected[] = {"a=1", "b=2", "b=x;y=z", "c=3,4"};
    assert_int_equal(settings.kafka_options.count, COUNT_OF(expected));
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_string_equal(settings.kafka_options.items[i], expected[i]);
    assert_refused(READ("--kafka-options-file=/"), "--kafka-options-file: read /: Is a directory");
}

static void a_commands_own_flag_hides_the_tables(void **state) {
    static char *own_value;
    static const struct setting own[] = {{"timeout", SETTING_TEXT, 0, NULL, "Its own", .letter = 't'}};
    line = (struct command_line){.usage = "u", .summary = "s", .own = own, .own_count = 1, .max_arguments = 2};
    line.own_values = (void *)&own_value;
    assert_int_equal(READ("--timeout", "", "-", "--", "--help"), 0);
    assert_string_equal(own_value, "");
    assert_int_equal(settings.defaults.timeout_ms, 60000);
    assert_string_equal(line.arguments.items[0], "-");
    assert_string_equal(line.arguments.items[1], "--help");
    assert_int_equal(READ("-h"), SETTINGS_HELP);
    scoped_buffer struct buffer help = {0};
    settings_help(&line, &help);
    assert_non_null(strstr(help.data, "-t, --timeout TEXT"));
    assert_null(strstr(help.data, "--timeout TIME"));
    assert_non_null(strstr(help.data, "--pool-size N"));
}

static void durations_are_read_as_written(void **state) {
    static const char *const bad[] = {"", "s", "-1s", "1 s", "1w", "1e3", "1.2.3", "99999999999d"};
    int64_t ms;
    for (size_t i = 0; i < COUNT_OF(bad); i++)
        if (duration_parse(bad[i], &ms))
            fail_msg("took %s", bad[i]);
    assert_true(duration_parse("1.1", &ms) && ms == 1100);
    assert_true(duration_parse("0.0001s", &ms) && ms == 1);
    struct dice dice = {5};
    for (int round = 0; round < 2000; round++) {
        static const int64_t units[] = {1, 1000, 60000, 3600000, 86400000};
        int64_t written = (int64_t)dice_below(&dice, 1000) * units[dice_below(&dice, COUNT_OF(units))];
        char text[32];
        duration_format(text, written);
        assert_true(duration_parse(text, &ms));
        assert_int_equal(ms, written);
    }
}

#define TEST(name) cmocka_unit_test_setup_teardown(name, start_over, start_over)

int main(void) {
    const struct CMUnitTest tests[] = {
        TEST(the_defaults_are_the_protocols),
        TEST(a_flag_beats_a_variable_which_beats_its_alias),
        TEST(the_sandbox_variables_keep_their_units),
        TEST(a_bad_value_is_refused_by_name),
        TEST(a_secret_is_never_quoted),
        TEST(a_default_and_its_cap_give_way_unless_both_are_set),
        TEST(kafka_properties_add_up_from_all_three_places),
        TEST(a_commands_own_flag_hides_the_tables),
        TEST(durations_are_read_as_written),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
