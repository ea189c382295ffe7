/* slotbag cancel. common/job_cancel.h says who does what. */
#include <limits.h>

#include "client/cli/commands.h"
#include "client/cli/find_pool.h"
#include "common/clock.h"
#include "common/quantity.h"
#include "common/text.h"

#define LONGEST_GRACE_NS (86400 * SB_SECOND)
#define KILL_NS (10 * SB_SECOND) /* for a job to go after SIGKILL */

static uint32_t read_pid(const char *text)
{
    uint64_t pid = 0;
    if (sb_parse_quantity(text, SB_PLAIN_NUMBER, &pid) < 0 || !pid || pid > INT_MAX)
        cli_die_of_usage("'%s' is not a PID; `slotbag status` shows each job's",
                         sb_quote(text).text);
    return (uint32_t)pid;
}

static int64_t read_grace_ns(const char *text)
{
    uint64_t ns = 0;
    if (sb_parse_quantity(text, SB_SECONDS, &ns) < 0 || ns > LONGEST_GRACE_NS)
        cli_die_of_usage("--grace: '%s' is not a number of seconds, or a time of up to 1d",
                         sb_quote(text).text);
    return (int64_t)ns;
}

/* A temporary pool may go with its last job. */
static bool job_lasts(const struct sb_call *call, int times_asked)
{
    struct sb_answer answer;
    return cli_ask_again(call, times_asked, &answer) && answer.reply.still_held;
}

static int command_cancel(char **argv)
{
    const char *pid = NULL;
    const char *grace = "5";
    const struct cli_option options[] = {{"grace", 0, NULL, &grace}, {0}};
    const char *name =
        cli_parse(&cancel_command, argv,
                  &(struct cli_syntax){.options = options, .operand = {"the job's PID", &pid}});
    uint32_t number = read_pid(pid);
    int64_t grace_ns = read_grace_ns(grace);
    struct sb_call call = cli_call_for(name, SB_OP_CANCEL);
    call.request.index = number;
    call.request.generation = (uint32_t)(grace_ns / SB_MS);
    struct sb_answer answer;
    cli_call(&call, &answer);

    struct sb_job_processes *job = &answer.reply.cancelled;
    bool is_root = geteuid() == 0; /* it may end those that have become another user, as by sudo */
    bool reached = answer.reply.was_signalled || sb_job_cancel(job, false, is_root);
    call.request.member = answer.reply.membership.member;
    call.request.incarnation = answer.reply.membership.incarnation;
    int64_t force_ns = sb_now_ns() + grace_ns;
    for (int asked = 0; job_lasts(&call, asked); asked++) {
        if (sb_now_ns() >= force_ns && (!answer.reply.was_signalled || is_root))
            reached |= sb_job_cancel(job, true, is_root);
        if (sb_now_ns() >= force_ns + KILL_NS)
            cli_die("the job is cancelled, but has not ended: %s",
                    reached ? "one of its processes has not yet died of SIGKILL, or belongs to "
                              "another user, which only root can end"
                            : "neither you nor the daemon may signal it; cancel it as root");
    }
    return EXIT_SUCCESS;
}

const struct cli_command cancel_command = {
    "cancel",
    command_cancel,
    "POOL PID [--grace SECONDS]",
    "end a waiting or running job, with all its processes",
    "  --grace SECONDS  the time from SIGTERM to SIGKILL (default 5)\n"
    "\n"
    "PID may be any of the job's processes. cancel waits until the job has ended.\n",
    false};
