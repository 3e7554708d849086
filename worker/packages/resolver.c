/* A depth-first search. Each level pins one project, and each demand knows the levels that caused it, so a dead end
 * jumps straight back to the last level that had a part in it. A project that was pinned before a tighter demand on it
 * came to light is first moved to the back of the order, which spares the search through its dependant's versions. */
#include "worker/packages/resolver.h"

#include <string.h>
#include <uthash.h>

#include "common/base/memory.h"
#include "worker/packages/marker.h"
#include "worker/packages/specifier.h"

#define DEMANDS_MAX_COUNT 8192
#define DEFERRALS_MAX 2
#define UNSETTLED SIZE_MAX
#define VERSIONS_NAMED 3
#define WARNINGS_MAX_BYTES (4 * KIB)

struct levels {
    uint64_t bits[RESOLVE_MAX_PACKAGES / 64];
};

struct project {
    char *name;
    bool is_installed, listed;
    struct version installed;
    struct wheels wheels;
    unsigned deferrals;

    const struct version *pin; /* NULL until it has one. It is `installed` if that is kept. */
    const struct wheel *wheel; /* NULL if the installed one is kept and no extra of it is wanted. */
    size_t level;
    UT_hash_handle hh;
};

struct demand {
    const struct requirement *requirement;
    struct project *project;
    const struct project *required_by; /* NULL for the job. */
    bool chosen;                       /* The job asked for it, itself or by an extra. */
    struct levels causes;
    size_t settled_at; /* The depth at which it was checked against the pin. */
};

struct search {
    struct resolution *resolution;
    const struct target *target;
    const struct allowlist *allowlist;
    const struct provider *provider;
    struct demand *demands;
    size_t count, steps, examined;
    struct error *err;
    bool keep_installed_working; /* No version may break the needs of a package that stays installed. */
    bool any_prerelease;         /* A pre-release may be tried once a project's final versions have all failed. */
    bool explained;              /* err holds a dead end. The first is kept, since it is about the newest versions. */
};

enum outcome { SOLVED, DEAD_END, START_OVER, FAILED };

static void levels_add(struct levels *levels, size_t level) {
    levels->bits[level / 64] |= (uint64_t)1 << level % 64;
}

static bool levels_take(struct levels *levels, size_t level) {
    uint64_t bit = levels->bits[level / 64] & (uint64_t)1 << level % 64;
    levels->bits[level / 64] ^= bit;
    return bit;
}

static void levels_merge(struct levels *levels, const struct levels *more) {
    for (size_t i = 0; i < COUNT_OF(levels->bits); i++)
        levels->bits[i] |= more->bits[i];
}

bool allowlist_has(const struct allowlist *allowlist, const char *name) {
    return allowlist->any || requirements_find(&allowlist->entries, name);
}

static enum outcome refuse(struct search *search, const char *name) {
    search->resolution->refusal = name;
    return FAILED;
}

static enum outcome give_up(struct search *search, int limit, const char *what) {
    struct error first = *search->err;
    error_set(search->err, ERROR_INVALID, "gave up after %d %s; state narrower versions%s%s", limit, what,
              search->explained ? ". The first obstacle: " : "", search->explained ? first.message : "");
    return refuse(search, "PackageConflict");
}

static struct project *project_named(struct search *search, const char *name) {
    struct project *project;
    HASH_FIND_STR(search->resolution->projects, name, project);
    if (project)
        return project;
    project = memory_zeroed(sizeof *project);
    project->name = text_copy(name);
    const char *installed = value_get_text(search->target->installed, name);
    project->is_installed = installed && version_parse(&project->installed, installed, strlen(installed));
    HASH_ADD_STR(search->resolution->projects, name, project);
    return project;
}

static enum outcome add_demand(struct search *search, struct demand demand) {
    if (search->count == DEMANDS_MAX_COUNT)
        return give_up(search, DEMANDS_MAX_COUNT, "requirements");
    demand.project = project_named(search, demand.requirement->name);
    demand.settled_at = UNSETTLED;
    search->demands[search->count++] = demand;
    return SOLVED;
}

static bool applies(const struct search *search, const struct requirement *requirement, const char *extra) {
    return !requirement->marker || marker_evaluate(requirement->marker, search->target->markers, extra) > 0;
}

/* The project's own requirements, or those that one of its extras adds. */
static enum outcome add_requirements(struct search *search, const struct project *project, const char *extra,
                                     const struct demand *reason) {
    struct demand demand = {.required_by = project, .chosen = reason && reason->chosen};
    if (reason)
        demand.causes = reason->causes;
    levels_add(&demand.causes, project->level);
    const struct requirements *requires = &project->wheel->metadata.requires;
    for (size_t i = 0; i < requires->count; i++) {
        demand.requirement = &requires->items[i];
        if (!applies(search, demand.requirement, extra) || (*extra && applies(search, demand.requirement, "")))
            continue;
        if (demand.chosen && !allowlist_has(search->allowlist, demand.requirement->name)) {
            error_set(search->err, ERROR_INVALID, "%s[%s] needs %s, which is not on this fleet's allowlist",
                      project->name, extra, demand.requirement->name);
            return refuse(search, "NotAllowed");
        }
        if (add_demand(search, demand) == FAILED)
            return FAILED;
    }
    return SOLVED;
}

static bool is_met(const struct demand *demand, const struct project *project, const struct version *version) {
    if (demand->requirement->has_url)
        return false;
    /* The sandbox does not report what an installed package's extras require. So a demand with extras needs a wheel of
     * the pinned version, whose metadata says that. */
    return specifier_matches(demand->requirement->specifier, version) &&
           (!demand->requirement->extras.count || !project->pin || project->wheel);
}

static bool meets_demands(const struct search *search, const struct project *project, const struct version *version) {
    for (const struct demand *demand = search->demands; demand < search->demands + search->count; demand++)
        if (demand->project == project &&
            (demand->requirement->has_url || !specifier_matches(demand->requirement->specifier, version)))
            return false;
    return true;
}

static bool some_demand(const struct search *search, const struct project *project, bool (*test)(const char *)) {
    for (const struct demand *demand = search->demands; demand < search->demands + search->count; demand++)
        if (demand->project == project && test(demand->requirement->specifier))
            return true;
    return false;
}

static bool is_replaced(const struct project *project) {
    return project && project->pin && project->pin != &project->installed;
}

/* Whether that version of the project would break the target's nth need. */
static bool breaks(const struct search *search, size_t n, const struct project *project,
                   const struct version *version) {
    const struct requirement *need = &search->target->needs.items[n];
    if (strcmp(need->name, project->name) != 0 || specifier_matches(need->specifier, version))
        return false;
    const struct project *dependant;
    HASH_FIND_STR(search->resolution->projects, search->target->dependants.items[n], dependant);
    return !is_replaced(dependant);
}

static bool is_candidate(const struct search *search, const struct project *project, const struct wheel *wheel) {
    const struct requirements *limits = &search->allowlist->entries;
    for (size_t i = 0; i < limits->count; i++)
        if (strcmp(limits->items[i].name, project->name) == 0 &&
            !specifier_matches(limits->items[i].specifier, &wheel->version))
            return false;
    for (size_t n = 0; search->keep_installed_working && n < search->target->needs.count; n++)
        if (breaks(search, n, project, &wheel->version))
            return false;
    return meets_demands(search, project, &wheel->version) &&
           (!wheel->yanked || some_demand(search, project, specifier_is_exact));
}

static bool has_candidate(const struct search *search, const struct project *project, bool final_only) {
    for (size_t i = 0; i < project->wheels.count; i++) {
        const struct wheel *wheel = project->wheels.items[i];
        if (!(final_only && version_is_prerelease(&wheel->version)) && is_candidate(search, project, wheel))
            return true;
    }
    return false;
}

static int list_wheels(struct search *search, struct project *project) {
    if (project->listed)
        return 0;
    project->listed = true;
    struct error err; /* Not search->err: a request that fails and is retried would overwrite the explanation there. */
    if (search->provider->list(search->provider->arg, project->name, &project->wheels, &err) == 0)
        return 0;
    *search->err = err;
    return -1;
}

static void describe_demands(const struct search *search, const struct project *project, struct buffer *out) {
    for (const struct demand *demand = search->demands; demand < search->demands + search->count; demand++) {
        const struct requirement *wanted = demand->requirement;
        if (demand->project != project || (out->len && !*wanted->specifier && !wanted->has_url))
            continue;
        buffer_printf(out, "%s%s%s", out->len ? " and " : "", wanted->name,
                      wanted->has_url ? " from a URL, which is refused" : wanted->specifier);
        if (demand->required_by)
            buffer_printf(out, " (needed by %s %s)", demand->required_by->name, demand->required_by->pin->text);
    }
    const struct requirement *limit = requirements_find(&search->allowlist->entries, project->name);
    if (limit && *limit->specifier)
        buffer_printf(out, " and the allowlist's %s", limit->text);
}

static void explain(struct search *search, const struct project *project, const char *name, const char *why) {
    if (search->explained)
        return;
    scoped_buffer struct buffer demands = {0};
    describe_demands(search, project, &demands);
    error_set(search->err, ERROR_INVALID, "cannot satisfy %.250s: %s", demands.data, why);
    search->explained = true;
    search->resolution->refusal = name;
}

static void explain_no_candidate(struct search *search, const struct project *project) {
    const struct wheels *wheels = &project->wheels;
    scoped_buffer struct buffer why = {0};
    if (wheels->count)
        buffer_printf(&why, "no wheel for %s has such a version; the newest are", search->target->label);
    else if (wheels->has_others)
        buffer_printf(&why, "it has no wheel for %s, and source builds are refused", search->target->label);
    else
        buffer_printf(&why, "this fleet's package sources do not have it%s",
                      wheels->forbidden ? "; one answered 403, which may also mean that its credentials are wrong"
                                        : "");
    for (size_t i = 0; i < wheels->count && i < VERSIONS_NAMED; i++)
        buffer_printf(&why, "%s %s%s", i ? "," : "", wheels->items[i]->version.text,
                      wheels->items[i]->yanked ? " (yanked)" : "");
    explain(search, project, wheels->count ? "PackageConflict" : "PackageNotFound", why.data);
}

static bool is_expanded(const struct search *search, const struct demand *demand, const char *extra) {
    for (const struct demand *other = search->demands; other < search->demands + search->count; other++)
        if (other->project == demand->project && other->settled_at != UNSETTLED && other->chosen >= demand->chosen &&
            text_list_has(&other->requirement->extras, extra))
            return true;
    return false;
}

static enum outcome add_extras(struct search *search, const struct demand *demand) {
    const struct project *project = demand->project;
    const struct text_list *extras = &demand->requirement->extras;
    for (size_t i = 0; i < extras->count; i++) {
        if (!demand->required_by && !text_list_has(&project->wheel->metadata.extras, extras->items[i])) {
            error_set(search->err, ERROR_INVALID, "%s %s has no extra called %s", project->name, project->pin->text,
                      extras->items[i]);
            return refuse(search, "PackageNotFound");
        }
        if (!is_expanded(search, demand, extras->items[i]) &&
            add_requirements(search, project, extras->items[i], demand) == FAILED)
            return FAILED;
    }
    return SOLVED;
}

static enum outcome meet_conflict(struct search *search, const struct demand *demand, struct levels *blame) {
    struct project *project = demand->project;
    if (list_wheels(search, project) < 0)
        return refuse(search, NULL);
    if (!has_candidate(search, project, false)) {
        explain_no_candidate(search, project);
    } else if (project->deferrals < DEFERRALS_MAX) {
        project->deferrals++;
        return START_OVER;
    }
    *blame = demand->causes;
    levels_add(blame, project->level);
    return DEAD_END;
}

/* Checks each new demand against its project's pinned version, if there is one. */
static enum outcome settle(struct search *search, size_t depth, struct levels *blame) {
    for (struct demand *demand = search->demands; demand < search->demands + search->count; demand++) {
        if (demand->settled_at != UNSETTLED || !demand->project->pin)
            continue;
        if (!is_met(demand, demand->project, demand->project->pin))
            return meet_conflict(search, demand, blame);
        if (add_extras(search, demand) == FAILED)
            return FAILED;
        demand->settled_at = depth;
    }
    return SOLVED;
}

static enum outcome solve(struct search *search, size_t depth, struct levels *blame);

static enum outcome examine(struct search *search, const struct project *project, struct wheel *wheel) {
    if (!wheel->examined && ++search->examined > RESOLVE_MAX_EXAMINED)
        return give_up(search, RESOLVE_MAX_EXAMINED, "wheels");
    struct error err;
    if (!wheel->examined && search->provider->examine(search->provider->arg, project->name, wheel, &err) < 0) {
        *search->err = err;
        return refuse(search, NULL);
    }
    wheel->examined = true;
    if (!wheel->defect)
        return SOLVED;
    scoped_text char *why = text_format("%s cannot be used: %s", wheel->filename, wheel->defect);
    explain(search, project, "PackageNotFound", why);
    return DEAD_END;
}

/* If the project helped to cause a dead end, its causes are added to blame. Otherwise they replace blame, and *jump is
 * set, since no other version of this project can help. */
static enum outcome try_pin(struct search *search, struct project *project, const struct version *version,
                            struct wheel *wheel, struct levels *blame, bool *jump) {
    if (++search->steps > RESOLVE_MAX_STEPS)
        return give_up(search, RESOLVE_MAX_STEPS, "tries");
    enum outcome outcome = wheel ? examine(search, project, wheel) : SOLVED;
    if (outcome != SOLVED)
        return outcome;
    size_t count = search->count;
    struct levels below = {0};
    project->pin = version;
    project->wheel = wheel;
    if (version != &project->installed)
        outcome = add_requirements(search, project, "", NULL);
    if (outcome == SOLVED)
        outcome = solve(search, project->level + 1, &below);
    if (outcome == SOLVED)
        return SOLVED;
    project->pin = NULL;
    search->count = count;
    for (size_t i = 0; i < count; i++)
        if (search->demands[i].settled_at > project->level)
            search->demands[i].settled_at = UNSETTLED;
    *jump = !levels_take(&below, project->level);
    if (*jump)
        *blame = below;
    else
        levels_merge(blame, &below);
    return outcome;
}

static enum outcome try_installed(struct search *search, struct project *project, struct levels *blame, bool *jump) {
    bool extras = false;
    for (const struct demand *demand = search->demands; demand < search->demands + search->count; demand++)
        extras |= demand->project == project && demand->requirement->extras.count;
    if (extras && list_wheels(search, project) < 0)
        return refuse(search, NULL);
    struct wheel *same = NULL;
    for (size_t i = 0; extras && i < project->wheels.count; i++)
        if (version_compare(&project->wheels.items[i]->version, &project->installed) == 0)
            same = project->wheels.items[i];
    return extras && !same ? DEAD_END : try_pin(search, project, &project->installed, same, blame, jump);
}

static enum outcome decide(struct search *search, struct project *project, struct levels *blame) {
    enum outcome outcome = DEAD_END;
    bool jump = false;
    if (project->is_installed && meets_demands(search, project, &project->installed))
        outcome = try_installed(search, project, blame, &jump);
    if (outcome != DEAD_END || jump)
        return outcome;
    if (list_wheels(search, project) < 0)
        return refuse(search, NULL);
    if (!has_candidate(search, project, false))
        explain_no_candidate(search, project);
    bool finals_first =
        !some_demand(search, project, specifier_names_prerelease) && has_candidate(search, project, true);
    for (int pass = 0; pass <= (finals_first && search->any_prerelease); pass++) {
        for (size_t i = 0; i < project->wheels.count && outcome == DEAD_END && !jump; i++) {
            struct wheel *wheel = project->wheels.items[i];
            bool is_due = !finals_first || version_is_prerelease(&wheel->version) == (pass == 1);
            if (is_due && is_candidate(search, project, wheel))
                outcome = try_pin(search, project, &wheel->version, wheel, blame, &jump);
        }
    }
    for (const struct demand *demand = search->demands; !jump && demand < search->demands + search->count; demand++)
        if (demand->project == project)
            levels_merge(blame, &demand->causes);
    return outcome;
}

static enum outcome solve(struct search *search, size_t depth, struct levels *blame) {
    enum outcome outcome = settle(search, depth, blame);
    struct project *next = NULL;
    for (const struct demand *demand = search->demands; demand < search->demands + search->count; demand++)
        if (!demand->project->pin && (!next || demand->project->deferrals < next->deferrals))
            next = demand->project;
    if (outcome != SOLVED || !next)
        return outcome;
    if (depth == RESOLVE_MAX_PACKAGES)
        return give_up(search, RESOLVE_MAX_PACKAGES, "packages");
    next->level = depth;
    return decide(search, next, blame);
}

static enum outcome search_for(struct search search, const struct requirements *wanted) {
    search.resolution->refusal = "PackageConflict";
    error_set(search.err, ERROR_INVALID, "no set of versions satisfies all of these packages and their dependencies");
    search.demands = must(calloc(DEMANDS_MAX_COUNT, sizeof *search.demands));
    enum outcome outcome = START_OVER;
    for (size_t i = 0; i < wanted->count && outcome != FAILED; i++)
        if (applies(&search, &wanted->items[i], "") &&
            add_demand(&search, (struct demand){&wanted->items[i], .chosen = true}) == FAILED)
            outcome = FAILED;
    while (outcome == START_OVER)
        outcome = solve(&search, 0, &(struct levels){0});
    free(search.demands);
    return outcome;
}

static void warn_of_breakage(const struct search *search, const struct project *project) {
    const struct target *target = search->target;
    struct buffer *out = &search->resolution->warnings;
    for (size_t n = 0; n < target->needs.count && out->len < WARNINGS_MAX_BYTES; n++)
        if (breaks(search, n, project, project->pin))
            buffer_printf(out, "%s %s needs %s%s, and may not work with %s.\n", target->dependants.items[n],
                          value_get_text(target->installed, target->dependants.items[n]), project->name,
                          target->needs.items[n].specifier, project->pin->text);
}

int resolve(struct resolution *resolution, const struct requirements *wanted, const struct target *target,
            const struct allowlist *allowlist, const struct provider *provider, struct error *err) {
    *resolution = (struct resolution){0};
    struct search search = {resolution, target,     allowlist,
                            provider,   .err = err, .keep_installed_working = target->needs.count > 0};
    enum outcome outcome = search_for(search, wanted);
    if (outcome != SOLVED && search.keep_installed_working && resolution->refusal) {
        search.keep_installed_working = false;
        outcome = search_for(search, wanted);
    }
    if (outcome == DEAD_END) {
        search.any_prerelease = true;
        outcome = search_for(search, wanted);
    }
    if (outcome != SOLVED)
        return -1;
    resolution->refusal = NULL;
    for (const struct project *project = resolution->projects; project; project = project->hh.next) {
        if (is_replaced(project)) {
            resolution->wheels[resolution->count++] = project->wheel;
            warn_of_breakage(&search, project);
        }
    }
    return 0;
}

void resolution_clear(struct resolution *resolution) {
    struct project *project = resolution->projects;
    HASH_CLEAR(hh, resolution->projects);
    for (struct project *next; project; project = next) {
        next = project->hh.next;
        wheels_clear(&project->wheels);
        free(project->name);
        free(project);
    }
    buffer_free(&resolution->warnings);
    resolution->count = 0;
}
