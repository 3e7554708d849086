#include "worker/guest/process/environment.h"

#include <fcntl.h>
#include <string.h>

#include "common/base/memory.h"
#include "worker/guest/io.h"
#include "worker/guest/process/spawn.h"

#define R_LIBRARY "home/.R-library"

/* Code often runs `python`, which Debian does not have. */
static void link_python(const struct sandbox *sandbox) {
    scoped_text char *python = spawn_find("python3", NULL);
    scoped_text char *folder = sandbox_folder(sandbox, "bin");
    scoped_text char *link = text_format("%s/python", folder);
    if (python && symlink(python, link) < 0)
        return; /* It is there already, or code does without. */
}

/* The folders to add to PATH. home/.local/bin is where the image's pip puts the scripts of local wheels. */
static char *script_folders(const struct sandbox *sandbox) {
    const char *state = sandbox->config->state;
    return sandbox->writable ? text_format("%s/bin:%s/packages/bin", state, state)
                             : text_format("%s/bin:%s/packages/bin:%s/home/.local/bin", state, state, state);
}

/* A login shell's /etc/profile sets PATH anew. */
static void write_profile(const struct sandbox *sandbox) {
    scoped_text char *home = sandbox_folder(sandbox, "home"), *path = text_format("%s/.profile", home);
    scoped_text char *folders = script_folders(sandbox), *line = text_format("PATH=\"$PATH:%s\"\n", folders);
    scoped_fd int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    if (fd >= 0)
        io_write_all(fd, line, strlen(line));
}

void environment_make_files(const struct sandbox *sandbox) {
    link_python(sandbox);
    write_profile(sandbox);
    free(sandbox_folder(sandbox, R_LIBRARY));  /* R ignores a library that is missing. */
    free(sandbox_folder(sandbox, "packages")); /* Python never looks again at a folder that was missing. */
}

/* For the programs that code starts. Scripts come last, so that code cannot replace what the guest itself runs. `bin`
 * holds the stand-in for pip, which must also come before a pip that was installed. */
static json_t *package_variables(const struct sandbox *sandbox) {
    const char *state = sandbox->config->state, *theirs = getenv("PYTHONPATH");
    bool has_theirs = theirs && *theirs;
    scoped_text char *stand_in = sandbox->writable ? text_copy("") : text_format("%s/bin:", state);
    scoped_text char *modules =
        text_format("%s%s/packages%s%s", stand_in, state, has_theirs ? ":" : "", has_theirs ? theirs : "");
    scoped_text char *folders = script_folders(sandbox), *programs = text_format("%s:%s", getenv("PATH"), folders);
    return value_pack("{soso}", "PYTHONPATH", value_text(modules, strlen(modules)), "PATH",
                      value_text(programs, strlen(programs)));
}

/* Libraries would otherwise start a thread for each of the machine's processors. */
static void size_thread_pools(const struct sandbox *sandbox) {
    static const char *const pools[] = {"OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS",
                                        "NUMEXPR_NUM_THREADS"};
    double cpus = json_number_value(value_get(sandbox->options, "cpus"));
    scoped_text char *threads = text_format("%d", cpus > 1 && cpus < 4096 ? (int)(cpus + 0.999999) : 1);
    for (size_t i = 0; i < COUNT_OF(pools); i++)
        setenv(pools[i], threads, !sandbox->writable);
}

/* The guest uses or extends these itself. The others apply only to the code, so that none acts on --bwrap's bwrap. */
static void take_sessions_variables(struct sandbox *sandbox) {
    static const char *const own[] = {"HOME", "PATH", "PYTHONPATH"};
    sandbox->env = json_copy(value_get(sandbox->options, "env"));
    for (size_t i = 0; i < COUNT_OF(own); i++) {
        if (value_get_text(sandbox->env, own[i]))
            setenv(own[i], value_get_text(sandbox->env, own[i]), true);
        json_object_del(sandbox->env, own[i]);
    }
}

void environment_set_up(struct sandbox *sandbox) {
    size_thread_pools(sandbox);
    setenv("PWD", sandbox->workdir.path, true);
    setenv("PATH", "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", false);
    if (sandbox->writable) {
        bool has_images_home = sandbox->config->home && !value_get(sandbox->options, "run_as");
        setenv("HOME", has_images_home ? sandbox->config->home : sandbox->user.home, true);
        take_sessions_variables(sandbox);
        const char *home = getenv("HOME");
        sandbox->home = text_copy(home && *home == '/' ? home : "/");
        return;
    }
    sandbox->home = sandbox_folder(sandbox, "home");
    setenv("HOME", sandbox->home, true);
    setenv("LANG", "C.UTF-8", false);
    setenv("MPLBACKEND", "Agg", false);
    /* %U is R's usual library, whose name only R knows. An older checkpoint may have packages there. */
    scoped_text char *libraries = text_format("%s/" R_LIBRARY ":%%U", sandbox->config->state);
    setenv("R_LIBS_USER", libraries, false);
    scoped_text char *bash = spawn_find("bash", NULL);
    setenv("SHELL", bash ? bash : "/bin/sh", false); /* The user's entry, if it has one, names nologin. */
    take_sessions_variables(sandbox);
    scoped_json json_t *packages = package_variables(sandbox);
    const char *name;
    json_t *value;
    json_object_foreach (packages, name, value)
        setenv(name, json_string_value(value), true);
    environment_make_files(sandbox);
}

static bool has_installed_packages(const struct sandbox *sandbox) {
    scoped_text char *folder = text_format("%s/packages", sandbox->config->state);
    return access(folder, F_OK) == 0;
}

json_t *environment_additions(const struct sandbox *sandbox, const char *home, json_t *job_env) {
    json_t *env =
        sandbox->writable && has_installed_packages(sandbox) ? package_variables(sandbox) : must(json_object());
    json_object_update(env, sandbox->env);
    if (home)
        json_object_set_new(env, "HOME", value_text(home, strlen(home)));
    json_object_update(env, job_env);
    return env;
}
