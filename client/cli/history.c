/* slotbag history: takes the best record of each job, and keeps the jobs that were asked about. */
#include <stdio.h>
#include <string.h>

#include "client/cli/commands.h"
#include "client/cli/history_output.h"
#include "client/cli/moment.h"
#include "common/text.h"
#include "common/values.h"

#define MOST_VALUES 128
#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

struct filter {
    const char *user;  /* or NULL */
    const char *value; /* a list, or NULL */
    /* Whether any job at all has them, at whatever time. */
    bool knows_user;
    bool knows_value;
};

static const struct sb_history_head *head_of(const struct report *report)
{
    return (const void *)report->start;
}

static void add_records(struct history *history, const struct report *report)
{
    const char *at = (const char *)(head_of(report) + 1);
    size_t most = history->count + head_of(report)->record_bytes / sizeof(struct sb_job_record);
    history->jobs = or_die(reallocarray(history->jobs, most + 1, sizeof(*history->jobs)));
    for (const char *end = at + head_of(report)->record_bytes; at < end;) {
        const struct sb_job_record *record = (const void *)at;
        history->jobs[history->count++] = (struct past_job){record, report};
        at += record->size;
    }
}

static int compare_ids(const struct past_job *a, const struct past_job *b)
{
    int order = COMPARE(a->record->asked_ns, b->record->asked_ns);
    order = order ? order : COMPARE(a->record->incarnation, b->record->incarnation);
    order = order ? order : COMPARE(a->record->uid, b->record->uid);
    return order ? order : COMPARE(a->report, b->report);
}

/* An end is better than a live job's record, and that is better than a guess at its end. */
static int worth_of(const struct sb_job_record *job)
{
    int certainty = sb_job_is_final(job) ? 2 : job->state <= SB_JOB_IS_RUNNING;
    return 2 * certainty + (job->started_ns != 0);
}

/* Of two ends the earlier is the better, since the other is from a later daemon. */
static int best_record_first(const void *a, const void *b)
{
    const struct sb_job_record *first = ((const struct past_job *)a)->record;
    const struct sb_job_record *second = ((const struct past_job *)b)->record;
    int order = compare_ids(a, b);
    order = order ? order : worth_of(second) - worth_of(first);
    if (order || sb_job_is_final(first))
        return order ? order : COMPARE(first->written_ns, second->written_ns);
    return COMPARE(second->until_ns, first->until_ns);
}

static int earliest_first(const void *a, const void *b)
{
    return COMPARE(job_began_ns(((const struct past_job *)a)->record),
                   job_began_ns(((const struct past_job *)b)->record));
}

static bool had_value(const struct sb_job_record *job, const char *wanted)
{
    const char *values = sb_job_values(job);
    for (const char *value = values; value < values + job->values_length;
         value += strlen(value) + 1)
        if (!strcmp(value, wanted) || sb_values_have(wanted, value))
            return true;
    return false;
}

static bool is_of_user(const struct past_job *job, const char *user)
{
    char number[16];
    snprintf(number, sizeof(number), "%u", job->record->uid);
    return !strcmp(user, number) || !strcmp(user, history_user(job, job->record->uid).text);
}

static bool matches(const struct history *history, struct filter *filter,
                    const struct past_job *job)
{
    const struct sb_job_record *record = job->record;
    bool has_user = !filter->user || is_of_user(job, filter->user);
    bool has_value = !filter->value || had_value(record, filter->value);
    filter->knows_user |= has_user;
    filter->knows_value |= has_value;
    return has_user && has_value && job_began_ns(record) <= history->until_ns &&
           record->until_ns >= history->since_ns;
}

static void choose_jobs(struct history *history, struct filter *filter)
{
    qsort(history->jobs, history->count, sizeof(*history->jobs), best_record_first);
    size_t kept = 0;
    struct past_job last = {0};
    for (size_t i = 0; i < history->count; i++) {
        struct past_job job = history->jobs[i];
        if ((!i || compare_ids(&job, &last) != 0) && matches(history, filter, &job))
            history->jobs[kept++] = job;
        last = job;
    }
    history->count = kept;
    qsort(history->jobs, history->count, sizeof(*history->jobs), earliest_first);
}

static void read_moment(const char *option, const char *text, int64_t after_ns, int64_t *moment_ns)
{
    if (text && !moment_parse(text, after_ns, moment_ns))
        cli_die_of_usage("%s: '%s' is not a time such as " MOMENT_FORMS, option, text);
}

/* A mistyped name must not pass for a quiet night. */
static void explain_no_match(const struct filter *filter)
{
    char text[SB_VALUE_SIZE];
    if (!filter->knows_user)
        printf("No job matches: the history has none of user '%s' at any time.\n",
               sb_printable(text, sizeof(text), filter->user));
    else if (!filter->knows_value)
        printf("No job matches: the history has none with the value '%s' at any time.\n",
               sb_printable(text, sizeof(text), filter->value));
    else
        puts("No job matches.");
}

static int command_history(char **argv)
{
    bool json = false;
    const char *since = NULL;
    const char *until = NULL;
    struct filter filter = {0};
    const struct cli_option options[] = {
        {"json", 0, &json, NULL},          {"user", 0, NULL, &filter.user},
        {"value", 0, NULL, &filter.value}, {"since", 0, NULL, &since},
        {"until", 0, NULL, &until},        {0}};
    const char *name = cli_parse(
        &history_command, argv, &(struct cli_syntax){.options = options, .pool_is_optional = true});
    if (filter.value && sb_values_count(filter.value, &(struct sb_error){""}) > MOST_VALUES)
        cli_die_of_usage("--value: the limit is %d values", MOST_VALUES);
    struct history history = {.until_ns = INT64_MAX};
    read_moment("--since", since, 0, &history.since_ns);
    read_moment("--until", until, history.since_ns, &history.until_ns);
    if (since && until && !strcmp(since, until))
        history.until_ns = history.since_ns; /* though the clock has moved on in between */
    if (history.until_ns < history.since_ns)
        cli_die_of_usage("--until %s is before --since %s", until, since);

    struct reports reports =
        reports_fetch_or_die(&(struct query){.op = SB_OP_HISTORY, .pool = name});
    bool knows_pool = false;
    for (const struct report *report = reports.each; report < reports.each + reports.count;
         report++) {
        add_records(&history, report);
        knows_pool |= head_of(report)->knows_pool;
        if (*head_of(report)->trouble.text)
            cli_say("the daemon in %s: %s", report->run_dir.path, head_of(report)->trouble.text);
    }
    bool has_jobs = history.count;
    if (!has_jobs && !knows_pool && *reports.system_outage.text)
        exit(EXIT_FAILURE); /* the daemon that is down may have them */
    if (name && !knows_pool && !has_jobs)
        cli_die("there is no pool '%s' that you may see, and no history of one", name);
    if (has_jobs)
        choose_jobs(&history, &filter);
    if (json)
        history_print_json(&history);
    else if (history.count)
        history_print_table(&history);
    else if (has_jobs)
        explain_no_match(&filter);
    else
        puts("There have been no jobs. The history lists only those of `slotbag run`.");
    free(history.jobs);
    return EXIT_SUCCESS;
}

const struct cli_command history_command = {
    "history",
    command_history,
    "[POOL] [OPTION]...",
    "list past and present jobs, and totals by user",
    "  --user USER     list only this user's jobs; USER is a name or a number\n"
    "  --value VALUES  list only jobs that held one of these values, such as 2,3\n"
    "  --since TIME    leave out jobs that ended before TIME\n"
    "  --until TIME    leave out jobs that began after TIME\n"
    "  --json          print JSON, with each job's whole command\n"
    "\n"
    "A TIME is like " MOMENT_FORMS ".\n",
    false};
