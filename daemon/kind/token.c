#include "daemon/kind/token.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "daemon/kind/value.h"
#include "daemon/os/command.h"
#include "daemon/os/log.h"
#include "daemon/store/backup.h"
#include "daemon/store/slot_journal.h"

#define DESTROY_TRIES 3
#define DESTROY_AGAIN_NS (500 * SB_MS)
#define LAUNCH_AGAIN_NS (50 * SB_MS)
#define RECORD_AGAIN_NS (200 * SB_MS)

static unsigned commands_running; /* of every pool */

struct token_op {
    struct command command;
    struct kind_context *context;
    uint32_t index;
    enum slot_op type;
    struct journal_entry entry;
    bool inherited;
    bool then_create; /* it destroys what an earlier try could not */
    int tries;
    struct timer again;
};

struct output_name {
    char text[SB_NAME_SIZE + 32];
};

static struct output_name output_of(const struct kind_context *context, uint32_t index)
{
    struct output_name name;
    snprintf(name.text, sizeof(name.text), "%s.%u.output", context->name, index);
    return name;
}

static bool is_made(const struct kind_context *context)
{
    return sb_kind_traits(context->settings->kind)->is_made;
}

static enum sb_key key_of(const struct kind_context *context, enum slot_op type)
{
    if (type == SLOT_OP_MAKE)
        return is_made(context) ? SB_SET_CREATE : SB_SET_RESET;
    return type == SLOT_OP_CHECK   ? SB_SET_VALIDATE
           : type == SLOT_OP_RESET ? SB_SET_RESET
                                   : SB_SET_DESTROY;
}

/* A token is destroyed by the command that went with the `create` which made it. */
static struct old_command command_for(const struct kind_context *context, enum slot_op type,
                                      const struct journal_entry *entry)
{
    struct old_command command;
    for (uint32_t at = 0; type == SLOT_OP_DESTROY &&
                          old_commands_next(&context->record->old_commands, &at, &command);)
        if (command.version == entry->made_version)
            return command;
    enum sb_key key = key_of(context, type);
    return (struct old_command){context->record->create_version, context->settings->text[key],
                                *environments_for(context->environments, key)};
}

static int write_entry(const struct kind_context *context, uint32_t index,
                       const struct journal_entry *entry, struct sb_error *error)
{
    int rc = journal_write(context->journal, index, entry, error);
    if (is_made(context))
        backup_token(context->name, index, entry);
    return rc;
}

static void erase_entry(const struct kind_context *context, uint32_t index)
{
    struct sb_error ignored;
    write_entry(context, index, &(struct journal_entry){0}, &ignored);
}

static bool record(struct token_op *op)
{
    struct sb_error error;
    if (write_entry(op->context, op->index, &op->entry, &error) == 0)
        return true;
    op->context->explain(op->context, &error);
    return false;
}

static bool is_undestroyed(const struct kind_context *context, uint32_t index)
{
    return is_made(context) && context->is_vacant(context, index) &&
           journal_read(context->journal, index).made;
}

/* An undestroyed token that has been made again is the new slot's, and must not be destroyed. */
static bool claim_value(const struct token_op *op, const char *value)
{
    const struct kind_context *context = op->context;
    for (uint32_t index = 0, count = journal_length(context->journal); index < count; index++) {
        struct journal_entry other = journal_read(context->journal, index);
        if (index == op->index || !other.made || strcmp(other.value, value) != 0)
            continue;
        if (!is_undestroyed(context, index))
            return false;
        erase_entry(context, index);
    }
    return true;
}

/* The segment gets the value first, since a later daemon lends what the journal says is made. */
static void take_value(struct token_op *op, bool exited_well)
{
    struct kind_context *context = op->context;
    struct journal_entry *entry = &op->entry;
    struct output_name name = output_of(context, op->index);
    SB_AUTO_CLOSE int output = openat(store.pools, name.text, O_RDONLY | O_CLOEXEC);
    char value[SB_VALUE_SIZE];
    bool succeeded = false;
    struct sb_error fault = {""};
    if (!command_last_line(output, value, &succeeded) || !succeeded || !*value)
        sb_fail(&fault, 0,
                "create must print the token's value, of 1 to 255 bytes, as its last line");
    else if (!claim_value(op, value))
        sb_fail(
            &fault, 0,
            "create printed '%.40s', which another slot has; $SLOTBAG_INDEX can tell them apart",
            value);
    if (*fault.text) {
        entry->op = SLOT_OP_DESTROY;
    } else {
        if (entry->made && strcmp(entry->value, value) != 0)
            log_line("pool %s: '%s' could not be destroyed, and is left behind", context->name,
                     entry->value);
        entry->made = true;
        entry->made_ns = sb_now_ns();
        entry->made_version = entry->making_version;
        entry->revoked = false;
        strncpy(entry->value, value, SB_VALUE_SIZE);
        if (kind_bag(context))
            value_write(context->segment, op->index, value);
    }
    if (*fault.text && exited_well)
        context->explain(context, &fault);
}

static bool launch(struct token_op *op);

static void end(struct token_op *op, bool succeeded)
{
    op->context->op_ended(op->context, op->index, succeeded);
    free(op);
}

/*
 * Until the journal has a new token's value, only the command's output would lead to it. Each try
 * claims the value again, since another slot may have got it into the journal first.
 */
static void end_creation(struct timer *timer)
{
    struct token_op *op = CONTAINER_OF(timer, struct token_op, again);
    struct journal_entry before = op->entry;
    take_value(op, !before.op);
    if (!record(op)) {
        op->entry = before;
        timer_start(timer, RECORD_AGAIN_NS);
        return;
    }
    unlinkat(store.pools, output_of(op->context, op->index).text, 0);
    end(op, !op->entry.op);
}

/* A token that its holder still has must really go before another of the same name is made. */
static bool should_destroy_again(struct token_op *op)
{
    const struct kind_context *context = op->context;
    bool in_use = op->entry.revoked && !context->is_clearing;
    if (++op->tries < DESTROY_TRIES || in_use)
        return true;
    log_line("pool %s: gave up destroying '%s' for now", context->name, op->entry.value);
    return false;
}

static void finish_command(struct token_op *op, bool succeeded)
{
    bool destroying = op->type == SLOT_OP_DESTROY && !op->inherited;
    if (destroying && !succeeded && !op->then_create && should_destroy_again(op)) {
        timer_start(&op->again, DESTROY_AGAIN_NS * (op->tries < 20 ? op->tries : 20));
        return;
    }
    bool creating = op->entry.op == SLOT_OP_MAKE && is_made(op->context);
    /* A token that is to be destroyed stays marked, so that no later daemon lends it. */
    if (succeeded && !op->inherited)
        op->entry.op = 0;
    else
        op->entry.op = SLOT_OP_DESTROY;
    op->entry.command = (struct identity){.pid = -1};
    if (destroying && succeeded)
        op->entry = (struct journal_entry){0};
    if (op->then_create) {
        op->then_create = false;
        op->type = SLOT_OP_MAKE;
        if (!launch(op))
            end(op, false);
        return;
    }
    if (creating) {
        op->again.on_time = end_creation;
        end_creation(&op->again);
        return;
    }
    record(op);
    end(op, succeeded && !op->inherited);
}

/* While a token is being created, the entry may still have its undestroyed predecessor. */
static const char *value_of(const struct token_op *op)
{
    return key_of(op->context, op->type) == SB_SET_CREATE ? "" : op->entry.value;
}

static void on_command_done(struct command *command, const struct sb_error *failure)
{
    struct token_op *op = CONTAINER_OF(command, struct token_op, command);
    commands_running -= !op->inherited;
    if (failure) {
        struct sb_error cause = *failure;
        if (*value_of(op))
            sb_fail(&cause, 0, "for '%.40s', %s", op->entry.value, failure->text);
        op->context->explain(op->context, &cause);
    }
    finish_command(op, !failure);
}

/* A failure to start does not count as a try while other commands use up the resources. */
static void destroy_again(struct timer *timer)
{
    struct token_op *op = CONTAINER_OF(timer, struct token_op, again);
    if (launch(op))
        return;
    if (commands_running)
        timer_start(timer, LAUNCH_AGAIN_NS);
    else
        finish_command(op, false);
}

static int open_output(const struct token_op *op, enum sb_key key)
{
    if (key != SB_SET_CREATE)
        return open("/dev/null", O_WRONLY | O_CLOEXEC);
    return openat(store.pools, output_of(op->context, op->index).text,
                  O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, KEPT_FILE_MODE);
}

static int record_command(struct command *command, struct sb_error *error)
{
    struct token_op *op = CONTAINER_OF(command, struct token_op, command);
    op->entry.command = command->identity;
    return write_entry(op->context, op->index, &op->entry, error);
}

/* The value goes in the environment, never in the shell's text. */
static bool launch(struct token_op *op)
{
    struct kind_context *context = op->context;
    enum sb_key key = key_of(op->context, op->type);
    const char *own_name = context->settings->text[SB_SET_ENV];
    char variables[4][SB_NAME_SIZE + SB_VALUE_SIZE];
    snprintf(variables[0], sizeof(variables[0]), "SLOTBAG_POOL=%s", context->name);
    snprintf(variables[1], sizeof(variables[1]), "SLOTBAG_INDEX=%u", op->index);
    snprintf(variables[2], sizeof(variables[2]), "SLOTBAG_VALUE=%s", value_of(op));
    snprintf(variables[3], sizeof(variables[3]), "%s=%s", own_name ? own_name : "", value_of(op));
    char *list[] = {variables[0], variables[1], variables[2], own_name ? variables[3] : NULL, NULL};

    op->command = (struct command){.on_identified = record_command,
                                   .on_done = on_command_done,
                                   .name = sb_setting_table[key].name,
                                   .pidfd.fd = -1,
                                   .errors = -1};
    struct sb_error error;
    SB_AUTO_CLOSE int output = open_output(op, key);
    int rc = output < 0 ? sb_fail_errno(&error, "cannot start %s", op->command.name) : 0;
    struct old_command command = command_for(context, op->type, &op->entry);
    if (key == SB_SET_CREATE)
        op->entry.making_version = command.version;
    op->entry.op = op->type;
    if (rc == 0)
        rc = command_start(&op->command, command.text ? command.text : ":", &command.environment,
                           list, output, setting_ns(context, SB_SET_COMMAND_TIMEOUT), &error);
    if (rc < 0) {
        op->context->explain(op->context, &error);
        op->entry.command = (struct identity){.pid = -1};
        record(op);
    }
    commands_running += rc == 0;
    return rc == 0;
}

static struct token_op *new_op(struct kind_context *context, uint32_t index, enum slot_op type,
                               const struct journal_entry *entry)
{
    struct token_op *op = malloc(sizeof(*op));
    if (op)
        *op = (struct token_op){.context = context,
                                .index = index,
                                .type = type,
                                .entry = *entry,
                                .again.on_time = destroy_again};
    else
        context->explain(context, &(struct sb_error){"the daemon is out of memory"});
    context->resources[index].op_data = op;
    return op;
}

static enum slot_op_result start(struct kind_context *context, uint32_t index, enum slot_op type,
                                 bool revoked)
{
    struct journal_entry entry = journal_read(context->journal, index);
    bool nothing_to_destroy = type == SLOT_OP_DESTROY && !entry.made;
    if (nothing_to_destroy || !command_for(context, type, &entry).text) {
        if (type == SLOT_OP_DESTROY && (entry.made || entry.op))
            erase_entry(context, index);
        return SLOT_OP_DONE;
    }
    if (!sb_kind_traits(context->settings->kind)->has_values)
        snprintf(entry.value, sizeof(entry.value), "%u", index);
    else if (!is_made(context))
        value_read(context->segment, index, entry.value);
    bool destroy_first = is_made(context) && type == SLOT_OP_MAKE && entry.made &&
                         command_for(context, SLOT_OP_DESTROY, &entry).text;
    if (is_made(context) && type == SLOT_OP_MAKE && !destroy_first)
        entry = (struct journal_entry){0};
    if (!kind_bag(context) && type != SLOT_OP_DESTROY)
        return SLOT_OP_DONE; /* it is about to be destroyed */
    if (type == SLOT_OP_DESTROY)
        entry.revoked |= revoked;
    struct token_op *op = new_op(context, index, destroy_first ? SLOT_OP_DESTROY : type, &entry);
    if (op)
        op->then_create = destroy_first;
    if (op && launch(op))
        return SLOT_OP_STARTED;
    if (op && type == SLOT_OP_DESTROY) {
        timer_start(&op->again, LAUNCH_AGAIN_NS);
        return SLOT_OP_STARTED;
    }
    free(op);
    context->resources[index].op_data = NULL;
    return SLOT_OP_FAILED;
}

static enum adoption adopt(struct kind_context *context, uint32_t index, struct sb_word word,
                           int64_t *age_ns)
{
    struct journal_entry entry = journal_read(context->journal, index);
    /* The last daemon may have died just before a `create`, or just after. */
    if (is_made(context) && entry.op != SLOT_OP_MAKE)
        unlinkat(store.pools, output_of(context, index).text, 0);
    if (word.state != SB_PARKED || (entry.made && !entry.op)) {
        int64_t now = sb_now_ns();
        *age_ns = entry.made && entry.made_ns < now ? now - entry.made_ns : 0;
        bool is_old = entry.made && entry.made_version != context->record->create_version;
        return is_old ? ADOPTED_BROKEN : ADOPTED_SOUND;
    }
    struct token_op *op = entry.op ? new_op(context, index, SLOT_OP_CHECK, &entry) : NULL;
    if (!op)
        return ADOPTED_NOTHING;
    op->inherited = true;
    op->command =
        (struct command){.on_done = on_command_done, .name = "an earlier daemon's command"};
    command_resume(&op->command, &entry.command, setting_ns(context, SB_SET_COMMAND_TIMEOUT));
    return ADOPTED_BUSY;
}

static void release(struct kind_context *context)
{
    for (uint32_t index = 0; index < context->count; index++) {
        SB_AUTO_FREE struct token_op *op = context->resources[index].op_data;
        if (op) {
            timer_stop(&op->again);
            command_let_go(&op->command);
        }
    }
}

static void interrupt(struct kind_context *context, uint32_t index)
{
    const struct token_op *op = context->resources[index].op_data;
    if (op)
        command_signal(&op->command, SIGKILL);
}

const struct kind_ops token_ops = {.keeps_journal = true,
                                   .start = start,
                                   .adopt = adopt,
                                   .release = release,
                                   .interrupt = interrupt,
                                   .is_undestroyed = is_undestroyed};
