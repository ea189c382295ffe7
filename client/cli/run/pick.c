#include "client/cli/run/pick.h"

#include <stdio.h>
#include <string.h>

#include "client/cli/cli.h"
#include "client/cli/run/note.h"
#include "client/cli/run/variable.h"
#include "common/list.h"
#include "common/text.h"
#include "common/values.h"

static const char *const no_values[] = {NULL};

/* As pick_apply() found them, in the environment; or NULL. */
static const char *enclosing_values;
static const char *allowed_values;

static struct variable_name variable_for(const struct job *job, const char *what)
{
    return pool_variable(what, job->membership.pool_id);
}

const char **pick_parse(const char *text)
{
    SB_AUTO_FREE char *stored = NULL;
    struct sb_error error;
    int count = sb_list_rewrite(text, SB_LIST_OF_VALUES, &stored, &error);
    if (count < 0 || (count = sb_values_count(stored, &error)) < 0)
        cli_die_of_usage("--pick: %s", error.text);
    if (count == 0)
        cli_die_of_usage("--pick: the list is empty");
    const char **picks = or_die(calloc((size_t)count + 1, sizeof(*picks)));
    struct sb_values values = {.rest = stored};
    for (int i = 0; i < count && sb_values_next(&values, &error) == 1; i++)
        picks[i] = or_die(strdup(values.value));
    return picks;
}

/* As a job gets them: only commas separate them. One block, to be freed. */
static const char **split(const char *text)
{
    size_t most = strlen(text) / 2 + 2;
    const char **items = or_die(calloc(1, most * sizeof(*items) + strlen(text) + 1));
    char *rest = memcpy(items + most, text, strlen(text) + 1);
    size_t count = 0;
    for (char *item = NULL; (item = strsep(&rest, ","));) {
        for (size_t end = strlen(item); end && strchr(SB_SPACE, item[end - 1]);)
            item[--end] = '\0';
        if (*(item += strspn(item, SB_SPACE)))
            items[count++] = item;
    }
    return items;
}

static bool contains(const char *const list[], const char *value)
{
    while (*list && strcmp(*list, value) != 0)
        list++;
    return *list;
}

static bool is_within(const char *text, const char *whole)
{
    SB_AUTO_FREE const char **items = split(text);
    SB_AUTO_FREE const char **all = split(whole);
    const char **item = items;
    while (*item && contains(all, *item))
        item++;
    return !*item && item != items;
}

/* A pool's made tokens are its own, so no other scheduler can have shared them out. */
static const char *find_allowed(const struct job *job)
{
    const char *name = job->membership.env;
    const char *found = *name && sb_pool_has_fixed_values(job->pool) ? getenv(name) : NULL;
    if (!job->membership.held_by_enclosing_jobs)
        return found;
    if (!found || (enclosing_values && is_within(found, enclosing_values)))
        return getenv(variable_for(job, "ALLOWED").text);
    if (enclosing_values)
        return found;
    cli_say("%s seems to have been set by the enclosing job, so it is replaced", name);
    return NULL;
}

#define REFUSE(job, failure, ...)                                                                  \
    (job_note_failure(failure), slotbag_close((job)->pool), cli_die(__VA_ARGS__))

static _Noreturn void refuse_allowed(const struct job *job, uint32_t usable)
{
    const char *name = job->membership.env;
    REFUSE(job, SB_JOB_VALUES_NOT_ALLOWED,
           "%s is already set to '%.200s', which leaves %u of the values of '%s'%s, and the job "
           "needs %zu; `slotbag show %s` lists them. If no scheduler set the variable, unset it",
           name, allowed_values, usable, job->join.request.name,
           job->picks ? " that --pick names" : "", job->lease_count, job->join.request.name);
}

static void restrict_to(const struct job *job, const char *const values[])
{
    if (sb_restrict_to_values(job->pool, values) < 0)
        REFUSE(job, SB_JOB_REQUEST_IMPOSSIBLE, "%s", slotbag_errmsg());
}

static void restrict_to_allowed(const struct job *job)
{
    SB_AUTO_FREE const char **allowed = split(allowed_values);
    size_t kept = 0;
    for (const char **value = allowed; *value; value++)
        if (!job->picks || contains(job->picks, *value))
            allowed[kept++] = *value;
    allowed[kept] = NULL;
    if (kept)
        restrict_to(job, allowed);
    uint32_t usable = kept ? sb_pool_values_left(job->pool, no_values) : 0;
    if (usable < job->lease_count)
        refuse_allowed(job, usable);
}

static void check_enclosing_values(const struct job *job)
{
    SB_AUTO_FREE const char **held = split(enclosing_values);
    uint32_t left = sb_pool_values_left(job->pool, held);
    if (left < job->lease_count && sb_pool_values_left(job->pool, no_values) >= job->lease_count)
        REFUSE(job, SB_JOB_BLOCKED_BY_OUTER_JOB,
               "this runs inside a job that holds %.200s of '%s', which leaves %u of the values "
               "that it may use, so waiting for %zu would never end",
               enclosing_values, job->join.request.name, left, job->lease_count);
}

/* The user's other jobs may end and make room, unless each is waiting for a nested job too. */
static void check_enclosing_cap(const struct job *job)
{
    uint32_t cap = sb_pool_max_per_user(job->pool);
    uint32_t held = cap ? sb_pool_held_by_user(job->pool) : 0;
    uint32_t enclosing = sb_min(job->membership.held_by_enclosing_jobs, held);
    if (!enclosing || job->lease_count > cap || held + job->lease_count <= cap)
        return;
    if (enclosing + job->lease_count > cap)
        REFUSE(job, SB_JOB_BLOCKED_BY_OUTER_JOB,
               "this runs inside a job that holds %u slot%s of '%s', where max_per_user is %u, so "
               "waiting for %zu more would never end",
               enclosing, sb_plural(enclosing), job->join.request.name, cap, job->lease_count);
    if (job->timeout_ms)
        cli_say("this runs inside a job, and its user holds %u slots of '%s', where max_per_user "
                "is %u; it waits until another of that user's jobs ends",
                held, job->join.request.name, cap);
}

/* If the pool has none of them, the borrow says so. */
static void warn_of_unknown_picks(const struct job *job)
{
    const char *unknown = NULL;
    bool knows_any = false;
    for (const char **value = job->picks; *value; value++) {
        restrict_to(job, (const char *const[]){*value, NULL});
        bool is_known = sb_pool_values_left(job->pool, no_values);
        knows_any |= is_known;
        unknown = unknown || is_known ? unknown : *value;
    }
    if (unknown && knows_any)
        cli_say("--pick: pool '%s' has no value '%.64s'", job->join.request.name, unknown);
}

static void warn_of_repeats(const struct job *job)
{
    uint32_t different = sb_pool_values_left(job->pool, no_values);
    if (different < job->lease_count && job->lease_count <= sb_pool_slot_limit(job->pool))
        cli_say("'%s' has only %u different value%s, so this job gets more than one share of some",
                job->join.request.name, different, sb_plural(different));
}

void pick_apply(const struct job *job)
{
    if (job->picks)
        restrict_to(job, job->picks); /* first, to refuse a list that is too long */
    if (job->picks && !job->quiet && sb_pool_has_fixed_values(job->pool))
        warn_of_unknown_picks(job);
    if (job->membership.held_by_enclosing_jobs)
        enclosing_values = getenv(variable_for(job, "HELD").text);
    allowed_values = find_allowed(job);
    if (allowed_values)
        restrict_to_allowed(job);
    else if (job->picks)
        restrict_to(job, job->picks);
    else if (!job->quiet)
        warn_of_repeats(job);
    if (enclosing_values)
        check_enclosing_values(job);
    if (job->membership.held_by_enclosing_jobs)
        check_enclosing_cap(job);
}

bool pick_export(const struct job *job, const char *values)
{
    SB_AUTO_FREE char *held = NULL;
    if (asprintf(&held, "%s%s%s", values, enclosing_values ? "," : "",
                 enclosing_values ? enclosing_values : "") < 0)
        or_die(NULL);
    struct variable_name allowed = variable_for(job, "ALLOWED");
    return setenv(variable_for(job, "HELD").text, held, true) == 0 &&
           (allowed_values ? setenv(allowed.text, allowed_values, true) : unsetenv(allowed.text)) ==
               0;
}
