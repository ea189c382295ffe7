#include "client/cli/words.h"

#include <stdio.h>
#include <string.h>

#include "client/cli/report.h"
#include "common/text.h"
#include "common/values.h"

#define ANSWER_MS 1000
#define MOST_VALUES 1000
#define VALUES_LINE "\nvalues = "

/* Other users may have chosen it, so one that a shell could act on is left out. */
static void offer(const char *word)
{
    if (*word && !word[strspn(word, SB_ALPHANUMERIC "_-.,:/@%+=")])
        puts(word);
}

static void print_pools(const struct sb_run_dir *run_dir)
{
    struct sb_call call = {.run_dir = *run_dir,
                           .request = {.protocol = SB_PROTOCOL, .op = SB_OP_STATUS},
                           .timeout_ms = ANSWER_MS,
                           .never_start = true};
    struct report report;
    if (report_fetch(&call, &report, &(struct sb_error){""}) < 0)
        return;
    for (struct pool_report part = {0}; report_next_pool(&report, &part);)
        offer(part.pool->name);
    report_free(&report);
}

static void print_all_pools(void)
{
    struct sb_run_dir run_dir;
    if (sb_run_dir_own(&run_dir, &(struct sb_error){""}) < 0)
        return;
    print_pools(&run_dir);
    if (run_dir.kind != SB_USER_RUN_DIR)
        return;
    sb_run_dir_system(&run_dir);
    print_pools(&run_dir);
}

static void print_values(struct sb_call call)
{
    call.request.op = SB_OP_SHOW;
    struct sb_answer answer;
    struct sb_error ignored;
    static char section[SB_SETTINGS_SIZE];
    if (sb_call(&call, &answer, &ignored) < 0 ||
        pread(answer.fds[0], section, sizeof(section) - 1, 0) < 0)
        return;
    char *line = strstr(section, VALUES_LINE);
    if (!line)
        return;
    line += strlen(VALUES_LINE);
    struct sb_values values = {.rest = strsep(&line, "\n")};
    for (int count = 0; count < MOST_VALUES && sb_values_next(&values, &ignored) == 1; count++)
        offer(values.value);
}

static void print_jobs(const struct pool_report *part)
{
    const struct sb_report_member *member = NULL;
    while ((member = report_next(part, SB_ENTRY_MEMBER, member)))
        if (member->keeper)
            printf("%u\n", member->pid);
}

static void print_queues(const struct pool_report *part)
{
    const struct sb_report_queue *queue = NULL;
    while ((queue = report_next(part, SB_ENTRY_QUEUE, queue)))
        offer(queue->name);
}

/* No other can be forgotten. */
static void print_silent_hosts(const struct pool_report *part)
{
    const struct sb_report_host *host = NULL;
    while ((host = report_next(part, SB_ENTRY_HOST, host)))
        if (host->silent_ns)
            offer(report_host_argument(part, host).text);
}

static void print_from_report(const struct sb_call *call, void (*print)(const struct pool_report *))
{
    struct report report;
    if (report_fetch(call, &report, &(struct sb_error){""}) < 0)
        return;
    for (struct pool_report part = {0}; report_next_pool(&report, &part);)
        print(&part);
    report_free(&report);
}

static void print_operands(const char *syntax, const char *pool)
{
    struct sb_call call;
    if (sb_call_existing(&call, SB_OP_STATUS, pool, &(struct sb_error){""}) < 0)
        return;
    call.timeout_ms = ANSWER_MS;
    call.never_start = true;
    if (strstr(syntax, "POOL VALUE"))
        print_values(call);
    else if (strstr(syntax, "POOL PID"))
        print_from_report(&call, print_jobs);
    else if (strstr(syntax, "POOL QUEUE"))
        print_from_report(&call, print_queues);
    else if (strstr(syntax, "POOL HOST"))
        print_from_report(&call, print_silent_hosts);
}

void words_print(const struct cli_command *command, const char *before)
{
    bool unsets = before && !strcmp(before, "--" SB_UNSET);
    for (int key = 0; unsets && key < SB_KEY_COUNT; key++)
        puts(sb_setting_table[key].name);
    if (before)
        print_operands(command->arguments, before);
    else if (strstr(command->arguments, "POOL"))
        print_all_pools();
}
