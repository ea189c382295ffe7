/* The commands that act on one queue. They join the pool, as any receiver would. */
#include <stdio.h>

#include "client/cli/commands.h"
#include "common/text.h"

struct named_queue {
    struct slotbag *pool;
    const char *name;
    int number;
};

static int or_fail(struct slotbag *pool, int rc)
{
    if (rc >= 0)
        return rc;
    cli_say("%s", slotbag_errmsg());
    slotbag_close(pool);
    cli_exit(EXIT_FAILURE);
}

static struct named_queue open_queue(const struct cli_command *command, char **argv)
{
    struct named_queue queue = {0};
    const char *pool =
        cli_parse(command, argv, &(struct cli_syntax){.operand = {"the queue", &queue.name}});
    struct slotbag_opts opts = {.size = sizeof(opts), .label = command->name};
    or_fail(NULL, slotbag_open(pool, &opts, &queue.pool));
    queue.number = or_fail(queue.pool, slotbag_queue(queue.pool, queue.name));
    return queue;
}

static int apply(const struct cli_command *command, char **argv, int (*call)(struct slotbag *, int))
{
    struct named_queue queue = open_queue(command, argv);
    int result = or_fail(queue.pool, call(queue.pool, queue.number));
    slotbag_close(queue.pool);
    return result;
}

static int command_finish(char **argv)
{
    return apply(&finish_command, argv, slotbag_finish);
}

static int command_reopen(char **argv)
{
    return apply(&reopen_command, argv, slotbag_reopen);
}

static int command_purge(char **argv)
{
    int count = apply(&purge_command, argv, slotbag_purge);
    printf("purged %d message%s\n", count, sb_plural((uint64_t)count));
    return EXIT_SUCCESS;
}

/* No more than there were, since one that fails again comes straight back. */
static int command_resend(char **argv)
{
    struct named_queue queue = open_queue(&resend_command, argv);
    char dead_name[2 * SB_QUEUE_NAME_SIZE];
    snprintf(dead_name, sizeof(dead_name), "%s" SB_DEAD_SUFFIX, queue.name);
    int dead = slotbag_queue(queue.pool, dead_name);
    if (dead < 0) {
        slotbag_close(queue.pool);
        cli_die_of_usage("resend takes the queue's own name, without " SB_DEAD_SUFFIX);
    }
    int count = 0;
    for (int depth = or_fail(queue.pool, slotbag_depth(queue.pool, dead)); count < depth; count++) {
        struct slotbag_lease lease;
        int rc = slotbag_recv(queue.pool, dead, 0, &lease);
        if (rc == -EAGAIN || rc == -EPIPE)
            break;
        or_fail(queue.pool,
                rc < 0 ? rc : slotbag_send(queue.pool, &lease, queue.number, lease.size));
    }
    slotbag_close(queue.pool);
    printf("sent %d dead letter%s again\n", count, sb_plural((uint64_t)count));
    return EXIT_SUCCESS;
}

const struct cli_command finish_command = {
    "finish",     command_finish,
    "POOL QUEUE", "refuse new messages for a queue, and tell its receivers",
    NULL,         false};
const struct cli_command reopen_command = {"reopen",     command_reopen,
                                           "POOL QUEUE", "let a finished queue take messages again",
                                           NULL,         false};
const struct cli_command purge_command = {
    "purge",
    command_purge,
    "POOL QUEUE",
    "throw away the messages that wait in a queue",
    "Give QUEUE.dead to throw away the queue's dead letters, which are the messages\n"
    "whose receivers failed too often.\n",
    false};
const struct cli_command resend_command = {
    "resend",     command_resend,
    "POOL QUEUE", "send a queue's failed messages (dead letters) to it again",
    NULL,         false};
