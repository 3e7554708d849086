/* Both versions' layouts, on plain folders: a machine has only one of them. */
#include "tests/unit/check.h"

#include <ftw.h>
#include <stdio.h>
#include <sys/stat.h>

#include "common/base/memory.h"
#include "worker/sandbox/local/cgroup.h"
#include "worker/sandbox/local/free_memory.h"
#include "worker/sandbox/local/small_file.h"

static const struct quota quota = {.memory_bytes = 1 << 20, .processes = 10, .cpu_quota_us = 50000};

static int enter_folder(void **state) {
    char *folder = *state = text_copy("/tmp/sandfleet-cgroup-XXXXXX");
    return mkdtemp(folder) && chdir(folder) == 0 ? mkdir("fs", 0755) : -1;
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *position) {
    return remove(path);
}

static int remove_folder(void **state) {
    scoped_text char *folder = *state;
    return nftw(folder, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

static void put(const char *folder, const char *name, const char *text) {
    mkdir(folder, 0755);
    assert_true(small_file_write(folder, name, "%s", text));
}

static void check(const char *folder, const char *name, const char *expected) {
    scoped_text char *text = small_file_read(folder, name);
    assert_non_null(text);
    assert_string_equal(text, expected);
}

static void version_2_uses_the_nearest_cgroup_whose_children_get_memory(void **state) {
    put("fs", "cgroup.controllers", "cpu memory pids");
    put("fs/user", "cgroup.subtree_control", "cpuset cpu memory pids\n");
    put("fs/user", "cgroup.procs", "");
    put("fs/user/shell", "cgroup.procs", "1\n2\n");
    put("fs/user/sandbox.id", "cgroup.procs", "");
    struct cgroup_parent parent;
    cgroup_parent_find(&parent, "fs", "0::/user/shell\n");
    scoped_text char *folders = cgroup_folders(&parent, "id");
    assert_string_equal(folders, "fs/user/sandbox.id\n");
    struct cgroup cgroup;
    assert_int_equal(cgroup_make(&cgroup, &parent, "id", &quota, &(struct error){0}), 0);
    check("fs/user/sandbox.id", "memory.max", "1048576");
    check("fs/user/sandbox.id", "memory.swap.max", "0");
    check("fs/user/sandbox.id", "pids.max", "12");
    check("fs/user/sandbox.id", "cpu.max", "50000 100000");
    cgroup_close(&cgroup);
    cgroup_parent_free(&parent);
}

static void version_2_moves_to_a_child_of_a_cgroup_of_its_own(void **state) {
    scoped_text char *self = text_format("%d", getpid());
    put("fs", "cgroup.controllers", "cpuset memory pids");
    put("fs", "cgroup.procs", self);
    struct cgroup_parent parent;
    cgroup_parent_find(&parent, "fs", "0::/\n");
    check("fs/worker", "cgroup.procs", self);
    check("fs", "cgroup.subtree_control", "+memory +pids");
    cgroup_parent_free(&parent);
}

static void version_2_may_offer_nothing(void **state) {
    put("fs", "cgroup.controllers", "memory");
    put("fs", "cgroup.procs", "1\n2\n");
    struct cgroup_parent parent;
    cgroup_parent_find(&parent, "fs", "0::/\n");
    scoped_text char *folders = cgroup_folders(&parent, "id");
    assert_string_equal(folders, "");
    cgroup_parent_free(&parent);
}

static void version_1_finds_each_controller_by_itself(void **state) {
    put("fs/memory", "memory.limit_in_bytes", "");
    put("fs/cpu", "tasks", "");
    put("fs/cpu/own", "cpu.cfs_quota_us", "");
    struct cgroup_parent parent;
    cgroup_parent_find(&parent, "fs", "4:cpuset:/other\n3:memory:/docker/unseen\n2:cpuacct,cpu:/own\n1:pids:/\n");
    scoped_text char *folders = cgroup_folders(&parent, "id");
    assert_string_equal(folders, "fs/memory/sandbox.id\nfs/cpu/own/sandbox.id\n");
    cgroup_parent_free(&parent);
}

#define MEMINFO "MemTotal:        8388608 kB\nMemFree:            1024 kB\nMemAvailable:    4194304 kB\n"

static void free_memory_on_version_2_is_the_least_room_of_any_ancestor(void **state) {
    assert_int_equal(free_memory_mb("proc", ""), -1);
    put("proc", "meminfo", MEMINFO);
    assert_int_equal(free_memory_total_mb("proc"), 8192);
    put("fs/pod", "memory.max", "max\n");
    put("fs/pod", "memory.current", "1073741824\n");
    put("fs/pod", "memory.stat",
        "file 838860800\nshmem 524288000\ninactive_file 104857600\nactive_file 209715200\nslab_reclaimable 1048576\n");
    put("fs/pod/own", "cgroup.controllers", "");
    assert_int_equal(free_memory_mb("proc", "fs/pod/own"), 4096);
    put("fs/pod", "memory.max", "2147483648\n");
    assert_int_equal(free_memory_mb("proc", "fs/pod/own"), 1024 + 301);
    put("fs/pod", "memory.high", "1073741824\n");
    assert_int_equal(free_memory_mb("proc", "fs/pod/own"), 301);
    put("fs/pod/own", "memory.max", "1048576\n");
    put("fs/pod/own", "memory.current", "4194304\n");
    assert_int_equal(free_memory_mb("proc", "fs/pod/own"), 0);
}

static void free_memory_on_version_1_counts_the_cache_of_children(void **state) {
    put("proc", "meminfo", MEMINFO);
    put("fs/memory", "memory.limit_in_bytes", "9223372036854771712\n");
    put("fs/memory", "memory.usage_in_bytes", "1073741824\n");
    put("fs/memory", "memory.stat",
        "inactive_file 1048576\ntotal_inactive_file 104857600\ntotal_active_file 2097152\n");
    assert_int_equal(free_memory_mb("proc", "fs/memory"), 4096);
    put("fs/memory", "memory.limit_in_bytes", "1073741824\n");
    assert_int_equal(free_memory_mb("proc", "fs/memory"), 102);
    put("fs/memory", "memory.limit_in_bytes", "7516192768\n");
    assert_int_equal(free_memory_mb("proc", "fs/memory"), 4096);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(version_2_uses_the_nearest_cgroup_whose_children_get_memory, enter_folder,
                                        remove_folder),
        cmocka_unit_test_setup_teardown(version_2_moves_to_a_child_of_a_cgroup_of_its_own, enter_folder, remove_folder),
        cmocka_unit_test_setup_teardown(version_2_may_offer_nothing, enter_folder, remove_folder),
        cmocka_unit_test_setup_teardown(version_1_finds_each_controller_by_itself, enter_folder, remove_folder),
        cmocka_unit_test_setup_teardown(free_memory_on_version_2_is_the_least_room_of_any_ancestor, enter_folder,
                                        remove_folder),
        cmocka_unit_test_setup_teardown(free_memory_on_version_1_counts_the_cache_of_children, enter_folder,
                                        remove_folder),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
