#include "worker/sandbox/local/machine.h"

#include <string.h>

#include "common/base/memory.h"
#include "worker/sandbox/local/small_file.h"

static char *find_program(const char *name) {
    const char *path = getenv("PATH");
    scoped_text char *folders = text_format("%s:" SYSTEM_PATH, path ? path : "");
    for (char *rest = folders, *folder; (folder = strsep(&rest, ":"));) {
        scoped_text char *program = text_format("%s/%s", folder, name);
        if (*folder == '/' && access(program, X_OK) == 0)
            return text_copy(program);
    }
    return NULL;
}

bool local_machine_find(struct local_machine *machine, const char *program) {
    if (!(machine->program = find_program(program)))
        return false;
    scoped_text char *membership = small_file_read("/proc/self", "cgroup");
    cgroup_parent_find(&machine->cgroups, CGROUP_MOUNT, membership ? membership : "");
    return true;
}

void local_machine_free(struct local_machine *machine) {
    free(machine->program);
    free(machine->version);
    free(machine->guest);
    buffer_free(&machine->filter);
    cgroup_parent_free(&machine->cgroups);
    *machine = (struct local_machine){0};
}

bool local_machine_limits_memory(const struct local_machine *machine) {
    return machine->cgroups.folders[CONTROLLER_MEMORY] && machine->cgroups.folders[CONTROLLER_PIDS];
}

void local_machine_check_cgroups(const struct local_machine *machine, const struct findings *findings,
                                 const char *check, const char *otherwise) {
    const char *remedy = "run the worker in a cgroup that it may write to, as systemd's Delegate=yes gives";
    if (!local_machine_limits_memory(machine))
        findings_add(findings, check, VERDICT_WARN, remedy, "it may make no cgroups: %s", otherwise);
    else if (!machine->cgroups.folders[CONTROLLER_CPU])
        findings_add(findings, check, VERDICT_WARN, remedy, "cpus cannot be enforced");
    else
        findings_add(findings, check, VERDICT_OK, NULL, "version %d limits memory, CPU and processes",
                     machine->cgroups.version);
}
