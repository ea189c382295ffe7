/* slotbag drain and undrain. */
#include "client/cli/commands.h"
#include "client/cli/find_pool.h"

static struct sb_call prepare(const char *name, enum sb_op op, const char *value,
                              const char *reason)
{
    struct sb_call call = cli_call_for(name, op);
    cli_add_argument(&call, value);
    cli_add_argument(&call, reason);
    return call;
}

static int command_drain(char **argv)
{
    const char *value = NULL;
    const char *reason = "";
    bool wait = false;
    const struct cli_option options[] = {
        {"reason", 0, NULL, &reason}, {"wait", 0, &wait, NULL}, {0}};
    const char *name =
        cli_parse(&drain_command, argv,
                  &(struct cli_syntax){.options = options, .operand = {"the value", &value}});
    struct sb_call call = prepare(name, SB_OP_DRAIN, value, reason);
    struct sb_answer answer;
    cli_call(&call, &answer);
    for (int asked = 0; wait && answer.reply.still_held; asked++)
        wait = cli_ask_again(&call, asked, &answer);
    free(call.environment.bytes);
    return EXIT_SUCCESS;
}

const struct cli_command drain_command = {
    "drain",
    command_drain,
    "POOL VALUE [OPTION]...",
    "stop lending a value; its holders keep it",
    "  --reason TEXT  a note that status and waiters show\n"
    "  --wait         wait until nobody holds the value\n"
    "\n"
    "VALUE may be a list, such as 2,3. If the pool has no values, give a slot number.\n",
    false};

static int command_undrain(char **argv)
{
    const char *value = NULL;
    const char *name =
        cli_parse(&undrain_command, argv, &(struct cli_syntax){.operand = {"the value", &value}});
    struct sb_call call = prepare(name, SB_OP_UNDRAIN, value, "");
    cli_call(&call, &(struct sb_answer){0});
    free(call.environment.bytes);
    return EXIT_SUCCESS;
}

const struct cli_command undrain_command = {
    "undrain", command_undrain, "POOL VALUE", "start lending a drained value again", NULL, false};
