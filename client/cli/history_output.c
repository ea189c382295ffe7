#include "client/cli/history_output.h"

#include <string.h>
#include <sys/wait.h>

#include "client/cli/cli.h"
#include "client/cli/columns.h"
#include "client/cli/json_output.h"
#include "common/clock.h"
#include "common/job_note.h"
#include "common/text.h"

#define VALUES_SHOWN 40   /* bytes */
#define COMMAND_SHOWN 200 /* likewise */
#define NEEDS_NO_QUOTES SB_ALPHANUMERIC "%+,-./:=@_"

static const struct {
    const char *key;
    const char *words;
} states[SB_JOB_STATES] = {
    [SB_JOB_IS_WAITING] = {"waiting", "waiting"},
    [SB_JOB_IS_RUNNING] = {"running", "running"},
    [SB_JOB_WAS_CUT_OFF] = {"rebooted", "cut off by a reboot"},
    [SB_JOB_WAS_LOST] = {"unknown", "end not recorded"},
    [SB_JOB_HAS_EXITED] = {"exited", "exit"},
    [SB_JOB_WAS_KILLED] = {"killed", "killed by"},
    [SB_JOB_WAS_CANCELLED] = {"cancelled", "cancelled by"},
    [SB_JOB_WAS_ABANDONED] = {"abandoned", "past abandon_after"},
    [SB_JOB_HAS_TIMED_OUT] = {"timed_out", "timed out"},
    [SB_JOB_WAS_REFUSED] = {"refused", "could not start"},
    [SB_JOB_LEFT_THE_LINE] = {"interrupted", "ended in line"},
    [SB_JOB_LOST_ITS_KEEPER] = {"keeper_killed", "keeper killed"},
    [SB_JOB_LOST_ITS_POOL] = {"pool_destroyed", "pool destroyed"},
    [SB_JOB_PASSED_HOST_TIMEOUT] = {"host_timeout", "past host_timeout"},
};

/* NULL if the job started, or if its record does not say. */
static const char *failure_of(const struct sb_job_record *job)
{
    static const char *const causes[SB_JOB_FAILURES] = {
        [SB_JOB_COMMAND_NOT_FOUND] = "command not found",
        [SB_JOB_COMMAND_NOT_RUNNABLE] = "command not runnable",
        [SB_JOB_REQUEST_IMPOSSIBLE] = "impossible request",
        [SB_JOB_VALUES_NOT_ALLOWED] = "env allows too few values",
        [SB_JOB_BLOCKED_BY_OUTER_JOB] = "outer job has the slots",
        [SB_JOB_TOO_MANY_WAITERS] = "too many waiters",
        [SB_JOB_NO_JOBSERVER] = "no jobserver",
        [SB_JOB_SYSTEM_ERROR] = "system error",
    };
    return job->state == SB_JOB_WAS_REFUSED && job->failure < SB_JOB_FAILURES ? causes[job->failure]
                                                                              : NULL;
}

struct user_words history_user(const struct past_job *job, uint32_t uid)
{
    const struct sb_history_head *head = (const void *)job->report->start;
    const char *name = uid == job->record->uid ? job->record->user : "";
    for (const struct sb_history_user *user =
             (const void *)((const char *)(head + 1) + head->record_bytes);
         !*name && (const char *)(user + 1) <= job->report->end; user++)
        if (user->uid == uid)
            name = user->name;
    struct user_words words;
    if (*name)
        snprintf(words.text, sizeof(words.text), "%s", name);
    else
        snprintf(words.text, sizeof(words.text), "%u", uid);
    return words;
}

static int64_t wait_end_ns(const struct sb_job_record *job)
{
    return job->started_ns ? job->started_ns : job->until_ns;
}

static int64_t held_ns(const struct sb_job_record *job)
{
    return job->until_ns - wait_end_ns(job);
}

struct total {
    const struct past_job *latest;
    size_t jobs;
    int64_t waited_ns;
    int64_t held_ns;
    double slot_seconds;
};

static int64_t counted_ns(const struct history *history, int64_t from_ns, int64_t to_ns)
{
    from_ns = from_ns > history->since_ns ? from_ns : history->since_ns;
    to_ns = to_ns < history->until_ns ? to_ns : history->until_ns;
    return to_ns > from_ns ? to_ns - from_ns : 0;
}

static int most_used_first(const void *a, const void *b)
{
    double first = ((const struct total *)a)->slot_seconds;
    double second = ((const struct total *)b)->slot_seconds;
    return (first < second) - (first > second);
}

/* The list ends with zeroes, and is the caller's to free. */
static struct total *totals_of(const struct history *history)
{
    struct total *totals = or_die(calloc(history->count + 1, sizeof(*totals)));
    size_t count = 0;
    for (size_t i = 0; i < history->count; i++) {
        const struct sb_job_record *job = history->jobs[i].record;
        struct total *total = totals;
        while (total->jobs && total->latest->record->uid != job->uid)
            total++;
        count += !total->jobs++;
        total->latest = &history->jobs[i];
        total->waited_ns += counted_ns(history, job->asked_ns, wait_end_ns(job));
        int64_t held = counted_ns(history, wait_end_ns(job), job->until_ns);
        total->held_ns += held;
        total->slot_seconds += held ? job->slot_seconds * (double)held / (double)held_ns(job) : 0;
    }
    qsort(totals, count, sizeof(*totals), most_used_first);
    return totals;
}

static struct user_words user_of(const struct past_job *job)
{
    return history_user(job, job->record->uid);
}

static struct sb_short_text signal_text(int status)
{
    struct sb_short_text words;
    const char *name = sigabbrev_np(WTERMSIG(status));
    if (name)
        snprintf(words.text, sizeof(words.text), "SIG%s", name);
    else
        snprintf(words.text, sizeof(words.text), "signal %d", WTERMSIG(status));
    return words;
}

enum column {
    POOL,
    USER,
    VALUES,
    WAITED,
    HELD,
    RESULT,
    COLUMN_COUNT,
};

struct cells {
    char text[COLUMN_COUNT][2 * SB_NAME_SIZE];
};

static const struct cells headings = {{"POOL", "USER", "VALUES", "WAITED", "HELD", "RESULT"}};

static void describe_values(const struct sb_job_record *job, char *text, size_t size)
{
    char joined[2 * VALUES_SHOWN] = "-";
    if (job->values_length)
        memset(joined, 0, sizeof(joined));
    for (size_t i = 0; i + 1 < job->values_length && i + 1 < sizeof(joined); i++)
        joined[i] = (char)(sb_job_values(job)[i] ? sb_job_values(job)[i] : ',');
    uint32_t listed = 0;
    for (size_t i = 0; i < job->values_length; i++)
        listed += !sb_job_values(job)[i];
    /* A build's slots change as it runs, and it is given no values. */
    if (job->slots > listed)
        snprintf(text, size, "up to %u slots", job->slots);
    else
        sb_valid_utf8(text, VALUES_SHOWN, joined);
}

static struct cells cells_of(const struct past_job *past)
{
    const struct sb_job_record *job = past->record;
    struct cells cells;
    size_t size = sizeof(cells.text[0]);
    snprintf(cells.text[POOL], size, "%s", job->pool);
    snprintf(cells.text[USER], size, "%s", user_of(past).text);
    describe_values(job, cells.text[VALUES], size);
    snprintf(cells.text[WAITED], size, "%s", sb_time_text(wait_end_ns(job) - job->asked_ns).text);
    snprintf(cells.text[HELD], size, "%s%s",
             job->started_ns && job->flags & SB_JOB_END_IS_ESTIMATED ? ">" : "",
             job->started_ns ? sb_time_text(held_ns(job)).text : "-");
    const char *words = states[job->state].words;
    if (job->state == SB_JOB_HAS_EXITED)
        snprintf(cells.text[RESULT], size, "%s %d", words, WEXITSTATUS(job->status));
    else if (job->state == SB_JOB_WAS_KILLED)
        snprintf(cells.text[RESULT], size, "%s %s", words, signal_text(job->status).text);
    else if (job->state == SB_JOB_WAS_CANCELLED)
        snprintf(cells.text[RESULT], size, "%s %s", words,
                 history_user(past, job->cancelled_by).text);
    else if (failure_of(job))
        snprintf(cells.text[RESULT], size, "%s: %s", words, failure_of(job));
    else
        snprintf(cells.text[RESULT], size, "%s", words);
    return cells;
}

static void print_cells(const struct cells *cells, const int widths[COLUMN_COUNT])
{
    for (int column = 0; column < COLUMN_COUNT; column++)
        cli_print_column(cells->text[column], widths[column]);
}

/* As it would be typed to a shell. */
static void write_word(FILE *out, const char *word)
{
    const char *quote = *word && !word[strspn(word, NEEDS_NO_QUOTES)] ? "" : "'";
    fputs(quote, out);
    for (const char *at = word; *at && at < word + COMMAND_SHOWN; at++)
        if (*at == '\'')
            fputs("'\\''", out);
        else
            fputc(*at, out);
    fputs(quote, out);
}

static void print_command(const struct sb_job_record *job)
{
    char line[2 * COMMAND_SHOWN] = "";
    FILE *out = or_die(fmemopen(line, sizeof(line) - 1, "w"));
    if (*job->label)
        fprintf(out, "[%s] ", job->label);
    for (const char *word = job->text; word < sb_job_values(job); word += strlen(word) + 1) {
        fputs(word > job->text ? " " : "", out);
        write_word(out, word);
    }
    fclose(out);
    char text[COMMAND_SHOWN];
    printf("  %s\n", sb_printable(text, sizeof(text), line));
}

static void print_totals(const struct history *history, int user_width)
{
    printf("\n%-*s %8s %10s %10s %11s\n", user_width, "USER", "JOBS", "WAITED", "HELD",
           "SLOT-HOURS");
    SB_AUTO_FREE struct total *totals = totals_of(history);
    for (const struct total *total = totals; total->jobs; total++) {
        char user[SB_PRINTABLE_SIZE(SB_USER_NAME_SIZE)];
        printf("%-*s %8zu %10s %10s %11.2f\n", user_width,
               sb_printable(user, sizeof(user), user_of(total->latest).text), total->jobs,
               sb_time_text(total->waited_ns).text, sb_time_text(total->held_ns).text,
               total->slot_seconds / 3600);
    }
}

void history_print_table(const struct history *history)
{
    int widths[COLUMN_COUNT] = {0};
    for (size_t i = 0; i <= history->count; i++) {
        struct cells cells = i < history->count ? cells_of(&history->jobs[i]) : headings;
        for (int column = 0; column < COLUMN_COUNT; column++)
            widths[column] = cli_widen_column(widths[column], cells.text[column]);
    }
    printf("%-19s", "STARTED");
    print_cells(&headings, widths);
    puts("  COMMAND");
    for (size_t i = 0; i < history->count; i++) {
        const struct sb_job_record *job = history->jobs[i].record;
        time_t seconds = job_began_ns(job) / SB_SECOND;
        char began[32];
        strftime(began, sizeof(began), "%F %T", localtime_r(&seconds, &(struct tm){0}));
        fputs(began, stdout);
        struct cells cells = cells_of(&history->jobs[i]);
        print_cells(&cells, widths);
        print_command(job);
    }
    print_totals(history, widths[USER]);
}

static double to_milliseconds(double seconds)
{
    return (double)(int64_t)(seconds * 1000) / 1000;
}

static json_t *seconds_if(bool is_known, int64_t ns)
{
    return is_known ? json_real(seconds_of(ns)) : json_null();
}

static json_t *outcome_json(const struct past_job *past)
{
    const struct sb_job_record *job = past->record;
    bool has_status = job->flags & SB_JOB_HAS_STATUS;
    bool was_signalled = has_status && WIFSIGNALED(job->status);
    int status = was_signalled ? 128 + WTERMSIG(job->status) : WEXITSTATUS(job->status);
    json_t *json = json_pack("{s:s, s:o, s:o}", "state", states[job->state].key, "exit_status",
                             has_status ? json_integer(status) : json_null(), "signal",
                             was_signalled ? json_integer(WTERMSIG(job->status)) : json_null());
    if (failure_of(job))
        return merged(json, json_pack("{s:s}", "cause", failure_of(job)));
    if (job->state != SB_JOB_WAS_CANCELLED)
        return json;
    return merged(json,
                  json_pack("{s:{s:I, s:o}}", "cancelled_by", "uid", (json_int_t)job->cancelled_by,
                            "user", text_of(history_user(past, job->cancelled_by).text)));
}

static json_t *job_json(const struct past_job *past)
{
    const struct sb_job_record *job = past->record;
    json_t *json = json_pack("{s:o, s:o, s:I, s:o, s:I, s:o}", "pool", text_of(job->pool), "dir",
                             text_of(past->report->run_dir.path), "uid", (json_int_t)job->uid,
                             "user", text_of(user_of(past).text), "pid", (json_int_t)job->pid,
                             "label", *job->label ? text_of(job->label) : json_null());
    json_t *use = json_pack(
        "{s:o, s:I, s:f, s:o, s:o, s:b, s:f, s:f, s:f}", "values",
        words_of(sb_job_values(job), job->values_length), "slots", (json_int_t)job->slots, "asked",
        seconds_of(job->asked_ns), "started", seconds_if(job->started_ns, job->started_ns), "ended",
        seconds_if(job->state > SB_JOB_IS_RUNNING, job->until_ns), "end_is_estimated",
        (job->flags & SB_JOB_END_IS_ESTIMATED) != 0, "waited_seconds",
        seconds_of(wait_end_ns(job) - job->asked_ns), "held_seconds", seconds_of(held_ns(job)),
        "slot_seconds", to_milliseconds(job->slot_seconds));
    return merged(merged(merged(json, command_json(job)), use), outcome_json(past));
}

static json_t *total_json(const struct total *total)
{
    return json_pack(
        "{s:I, s:o, s:I, s:f, s:f, s:f}", "uid", (json_int_t)total->latest->record->uid, "user",
        text_of(user_of(total->latest).text), "jobs", (json_int_t)total->jobs, "waited_seconds",
        seconds_of(total->waited_ns), "held_seconds", seconds_of(total->held_ns), "slot_seconds",
        to_milliseconds(total->slot_seconds));
}

void history_print_json(const struct history *history)
{
    fputs("{\"jobs\": [", stdout);
    for (size_t i = 0; i < history->count; i++)
        json_print(i ? ",\n  " : "\n  ", job_json(&history->jobs[i]), 0);
    fputs("],\n \"users\": [", stdout);
    SB_AUTO_FREE struct total *totals = totals_of(history);
    for (const struct total *total = totals; total->jobs; total++)
        json_print(total > totals ? ",\n  " : "\n  ", total_json(total), 0);
    puts("]}");
}
