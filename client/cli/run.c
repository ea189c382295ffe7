/* slotbag run: its options, and getting the slots. job.h has the rest. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sysexits.h>

#include "client/cli/cli.h"
#include "client/cli/job.h"
#include "client/cli/progress.h"
#include "shm/cleanup.h"
#include "shm/clock.h"
#include "shm/quantity.h"
#include "shm/text.h"

#define LEAST_JOIN_MS 1500 /* however short -w is, a daemon that has to start gets this long */

static uint64_t read_number(const char *option, const char *text, uint64_t least, uint64_t most)
{
    uint64_t number = 0;
    if (sb_parse_quantity(text, SB_PLAIN_NUMBER, &number) < 0 || number < least || number > most)
        cli_die_of_usage("%s: '%s' is not a whole number from %u to %u", option, text,
                         (unsigned)least, (unsigned)most);
    return number;
}

static int read_timeout_ms(bool nonblock, const char *text)
{
    if (nonblock && text)
        cli_die_of_usage("-n does not wait, and -w does: give one of them");
    if (!text)
        return nonblock ? 0 : -1;
    uint64_t ns = 0;
    int rc = sb_parse_quantity(text, SB_SECONDS, &ns);
    if (rc == -EINVAL)
        cli_die_of_usage("-w: '%s' is not a number of seconds, or a time such as 10m", text);
    if (rc < 0 || ns > (uint64_t)INT_MAX * SB_MS)
        cli_die_of_usage("-w: %s is over the limit of 24 days; without -w there is none", text);
    return (int)((ns + SB_MS - 1) / SB_MS);
}

static enum leftovers read_leftovers(const char *text)
{
    static const char *const words[] = {
        [LEFTOVERS_WAIT] = "wait", [LEFTOVERS_KILL] = "kill", [LEFTOVERS_IGNORE] = "ignore"};
    for (size_t i = 0; i < SB_LENGTH(words); i++)
        if (!strcmp(text, words[i]))
            return (enum leftovers)i;
    cli_die_of_usage("--leftovers: '%s' is not one of wait, kill and ignore", text);
}

static void label_with(char label[SB_NAME_SIZE], char **command)
{
    char line[2 * SB_NAME_SIZE];
    size_t used = 0;
    for (char **word = command; *word && used < sizeof(line); word++)
        used += (size_t)snprintf(line + used, sizeof(line) - used, "%s%s", used ? " " : "", *word);
    sb_valid_utf8(label, SB_NAME_SIZE, line);
}

static void join(struct job *job, const char *name, struct sb_settings *settings)
{
    struct sb_call call;
    struct sb_error error;
    bool creating = sb_settings_any(settings);
    if (creating && sb_settings_finish(settings, &error) < 0)
        cli_die_of_usage("%s", error.text);
    int rc = creating ? sb_call_creating(&call, SB_OP_JOIN, name, settings, &error)
                      : sb_call_existing(&call, SB_OP_JOIN, name, &error);
    if (rc < 0)
        cli_die("%s%s", error.text, rc == -ENOENT ? "; --slots or --values would make it" : "");
    call.request.flags = SB_REQUEST_JOB;
    label_with(call.request.label, job->command);
    struct sb_reply reply;
    if (job->timeout_ms > 0)
        call.timeout_ms = job->timeout_ms > LEAST_JOIN_MS ? job->timeout_ms : LEAST_JOIN_MS;
    rc = sb_open(&call, SLOTBAG_IN_ORDER, &job->pool, &reply);
    if (rc == -ETIMEDOUT && job->timeout_ms >= 0)
        cli_fail_with(job->gave_up);
    if (rc < 0)
        cli_die("%s", slotbag_errmsg());
    if (*reply.message.text)
        cli_say("%s", reply.message.text);
    job->member = job->pool->member;
    job->incarnation = job->pool->incarnation;

    uint32_t limit = atomic_load(&sb_header(&sb_handle_of(job->pool)->bag)->slot_limit);
    uint32_t enclosing = reply.admission.held_by_enclosing_jobs;
    sb_handle_of(job->pool)->goes_first = enclosing;
    if (job->lease_count > limit || job->lease_count + enclosing <= limit)
        return;
    slotbag_close(job->pool);
    cli_die("this runs inside a job that holds %u of the %u slot%s of '%s', so waiting for %zu "
            "more would never end",
            enclosing, limit, sb_plural(limit), name, job->lease_count);
}

/*
 * Otherwise our own descriptors would take the numbers of closed streams, and get what is meant for
 * those. The command finds them closed again.
 */
static void reserve_standard_streams(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/", O_PATH | O_CLOEXEC) != fd)
            cli_die("cannot reserve descriptor %d: %m", fd);
}

static bool is_full(const struct job *job, uint32_t ahead)
{
    const struct sb_bag *bag = &sb_handle_of(job->pool)->bag;
    const struct sb_header *header = sb_header(bag);
    struct sb_census census = sb_take_census(bag);
    return header->paused || header->failing ||
           census.held + census.queued + ahead + job->lease_count > header->slot_limit;
}

static bool has_filled(void *job)
{
    return is_full(job, 0);
}

/* -n does not wait for holders. It does for a slot that has only to be made, checked or reset. */
static int borrow_unless_full(struct job *job)
{
    int rc = sb_borrow_many(job->pool, job->lease_count, 0, job->leases, NULL);
    if (rc != -EAGAIN || is_full(job, sb_cells_demand(&sb_handle_of(job->pool)->bag)))
        return rc;
    struct sb_observer observer = {.wants_out = has_filled, .context = job};
    rc = sb_borrow_many(job->pool, job->lease_count, -1, job->leases, &observer);
    return rc == -EINTR ? sb_borrow_many(job->pool, job->lease_count, 0, job->leases, NULL) : rc;
}

int command_run(char **argv)
{
    cli_fail_with(EXIT_OWN_FAILURE);
    reserve_standard_streams();
    static struct sb_settings settings;
    static struct job job;
    bool nonblock = false;
    const char *take = "1";
    const char *wait = NULL;
    const char *conflict = NULL;
    const char *leftovers = "wait";
    const struct cli_option options[] = {
        {"take", 0, NULL, &take},           {"nonblock", 'n', &nonblock, NULL},
        {"wait", 'w', NULL, &wait},         {"conflict-exit-code", 'E', NULL, &conflict},
        {"leftovers", 0, NULL, &leftovers}, {0}};
    const char *name = cli_parse(
        argv,
        &(struct cli_syntax){.options = options, .settings = &settings, .command = &job.command});
    if (!job.command[0])
        cli_die_of_usage("the command is missing: slotbag run %s -- COMMAND...", name);
    job.lease_count = read_number("--take", take, 1, SB_MAX_SLOTS);
    job.leftovers = read_leftovers(leftovers);
    job.timeout_ms = read_timeout_ms(nonblock, wait);
    job.gave_up = conflict ? (int)read_number("-E", conflict, 0, 255) : EX_TEMPFAIL;

    join(&job, name, &settings);
    job.leases = calloc(job.lease_count, sizeof(*job.leases));
    if (!job.leases)
        cli_die("out of memory");
    int rc = job.timeout_ms == 0 ? borrow_unless_full(&job)
                                 : sb_borrow_many(job.pool, job.lease_count, job.timeout_ms,
                                                  job.leases, progress_observer(job.pool));
    progress_end();
    if (rc == 0)
        job_run(&job);
    cli_say("%s", slotbag_errmsg());
    slotbag_close(job.pool);
    return rc == -EAGAIN || rc == -ETIMEDOUT || rc == -EHOSTDOWN ? job.gave_up : EXIT_OWN_FAILURE;
}
