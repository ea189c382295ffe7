/* slotbag run: its options. job.h has the rest. */
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sysexits.h>

#include "client/cli/commands.h"
#include "client/cli/run/wrapper.h"
#include "common/clock.h"
#include "common/job_mark.h"
#include "common/quantity.h"
#include "common/text.h"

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

static void prepare_join(struct job *job, const char *name, struct sb_settings *settings)
{
    struct sb_call *call = &job->join;
    struct sb_error error;
    bool creating = sb_settings_any(settings);
    if (creating && sb_settings_finish(settings, &error) < 0)
        cli_die_of_usage("%s", error.text);
    int rc = creating ? sb_call_creating(call, SB_OP_JOIN, name, settings, &error)
                      : sb_call_existing(call, SB_OP_JOIN, name, &error);
    if (rc < 0)
        cli_die("%s%s", error.text, rc == -ENOENT ? "; --slots or --values would make it" : "");
    call->request.flags = SB_REQUEST_JOB;
    call->request.job_mark = job->leftovers == LEFTOVERS_IGNORE ? 0 : job->tree.mark;
    label_with(call->request.label, job->command);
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

static int command_run(char **argv)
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
        &run_command, argv,
        &(struct cli_syntax){.options = options, .settings = &settings, .command = &job.command});
    if (!job.command[0])
        cli_die_of_usage("the command is missing: slotbag run %s -- COMMAND...", name);
    job.lease_count = read_number("--take", take, 1, SB_MAX_SLOTS);
    job.leftovers = read_leftovers(leftovers);
    job.timeout_ms = read_timeout_ms(nonblock, wait);
    job.timeout_status = conflict ? (int)read_number("-E", conflict, 0, 255) : EX_TEMPFAIL;
    job.tree.mark = sb_job_mark_new();
    prepare_join(&job, name, &settings);
    wrapper_run(&job);
}

const struct cli_command run_command = {
    "run",
    command_run,
    "POOL [OPTION]... -- COMMAND...",
    "run a command while it holds a slot",
    "  --take N                   hold N slots, all or none\n"
    "  -n, --nonblock             give up if that would mean waiting\n"
    "  -w, --wait SECONDS         give up after this long\n"
    "  -E, --conflict-exit-code N exit with N on giving up (default 75)\n"
    "  --leftovers wait|kill|ignore\n"
    "                             for processes that outlive the command: keep the slot\n"
    "                             until they are gone (default), end them, or let go\n"
    "\n"
    "The command gets SLOTBAG_VALUE and SLOTBAG_INDEX. Settings make the pool on first use.\n"
    "The exit status is the command's; else 125 (slotbag failed), 126 or 127 (cannot run).\n",
    true};
