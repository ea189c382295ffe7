/*
 * Tokens and counts, by the pool's commands. A token that was given rather than created is "made"
 * by resetting it, and needs no destroying.
 *
 * The ledger says what is about to be done before it is. A later daemon waits for any command that
 * it finds there, and then destroys the token, since it cannot know what state that left.
 *
 * A token that cannot be destroyed stays in the ledger, since its server may just be down. It is
 * tried again before each `create` in its slot, and forgotten only when one of those works.
 */
#include "daemon/kind/token.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"
#include "daemon/os/command.h"
#include "daemon/os/log.h"
#include "daemon/pool/lifecycle.h"
#include "daemon/pool/supply.h"
#include "daemon/store/backup.h"
#include "daemon/store/slot_journal.h"

#define DESTROY_TRIES 3
#define DESTROY_AGAIN_NS (500 * SB_MS)
#define LAUNCH_AGAIN_NS (50 * SB_MS)

static unsigned commands_running; /* of every pool */

struct token_chore {
    struct command command;
    struct lifecycle *life;
    uint32_t index;
    enum stage stage;
    struct journal_entry entry;
    bool inherited;
    bool then_create; /* it destroys what an earlier try could not */
    int tries;
    struct timer again;
};

struct output_name {
    char text[SB_NAME_SIZE + 32];
};

static struct output_name output_of(const struct token_chore *chore)
{
    struct output_name name;
    snprintf(name.text, sizeof(name.text), "%s.%u.output", chore->life->pool->name, chore->index);
    return name;
}

static bool is_created(const struct lifecycle *life)
{
    return life->pool->settings.text[SB_SET_CREATE];
}

static enum sb_key key_of(const struct lifecycle *life, enum stage stage)
{
    if (stage == STAGE_MAKING)
        return is_created(life) ? SB_SET_CREATE : SB_SET_RESET;
    return stage == STAGE_CHECKING    ? SB_SET_VALIDATE
           : stage == STAGE_RESETTING ? SB_SET_RESET
                                      : SB_SET_DESTROY;
}

static int write_entry(const struct lifecycle *life, uint32_t index,
                       const struct journal_entry *entry, struct sb_error *error)
{
    int rc = journal_write(life->journal, index, entry, error);
    if (is_created(life))
        backup_token(life->pool->name, index, entry);
    return rc;
}

static void erase_entry(const struct lifecycle *life, uint32_t index)
{
    struct sb_error ignored;
    write_entry(life, index, &(struct journal_entry){0}, &ignored);
}

static bool record(struct token_chore *chore)
{
    struct sb_error error;
    if (write_entry(chore->life, chore->index, &chore->entry, &error) == 0)
        return true;
    lifecycle_explain(chore->life, &error);
    return false;
}

static bool is_undestroyed(const struct lifecycle *life, uint32_t index)
{
    return lifecycle_is_vacant(life->pool, index) && journal_read(life->journal, index).made;
}

/* An undestroyed token that has been made again is the new slot's, and must not be destroyed. */
static bool claim_value(const struct token_chore *chore, const char *value)
{
    const struct lifecycle *life = chore->life;
    for (uint32_t index = 0, count = journal_length(life->journal); index < count; index++) {
        struct journal_entry other = journal_read(life->journal, index);
        if (index == chore->index || !other.made || strcmp(other.value, value) != 0)
            continue;
        if (!is_undestroyed(life, index))
            return false;
        erase_entry(life, index);
    }
    return true;
}

/* The output is removed only once the ledger has the value. */
static bool take_value(struct token_chore *chore, bool exited_well)
{
    struct pool *pool = chore->life->pool;
    struct journal_entry *entry = &chore->entry;
    struct output_name name = output_of(chore);
    SB_AUTO_CLOSE int output = openat(store.pools, name.text, O_RDONLY | O_CLOEXEC);
    char value[SB_VALUE_SIZE];
    bool succeeded = false;
    struct sb_error fault = {""};
    if (!command_last_line(output, value, &succeeded) || !succeeded || !*value)
        sb_fail(&fault, 0,
                "create must print the token's value, of 1 to 255 bytes, as its last line");
    else if (!claim_value(chore, value))
        sb_fail(
            &fault, 0,
            "create printed '%.40s', which another slot has; $SLOTBAG_INDEX can tell them apart",
            value);
    if (*fault.text) {
        entry->chore = STAGE_DESTROYING;
    } else {
        if (entry->made && strcmp(entry->value, value) != 0)
            log_line("pool %s: '%s' could not be destroyed, and is left behind", pool->name,
                     entry->value);
        entry->made = true;
        entry->made_ns = sb_now_ns();
        entry->revoked = false;
        strncpy(entry->value, value, SB_VALUE_SIZE);
    }
    bool recorded = record(chore);
    unlinkat(store.pools, name.text, 0);
    if (*fault.text && exited_well)
        lifecycle_explain(chore->life, &fault);
    if (!*fault.text && pool_is_open(pool))
        supply_write_value(pool, chore->index, value);
    return !*fault.text && recorded;
}

static bool launch(struct token_chore *chore);

static void end(struct token_chore *chore, bool succeeded)
{
    lifecycle_chore_done(chore->life, chore->index, succeeded);
    free(chore);
}

/* A token that its holder still has must really go before another of the same name is made. */
static bool should_destroy_again(struct token_chore *chore)
{
    const struct lifecycle *life = chore->life;
    bool in_use = chore->entry.revoked && !life->clearing;
    if (++chore->tries < DESTROY_TRIES || in_use)
        return true;
    log_line("pool %s: gave up destroying '%s' for now", life->pool->name, chore->entry.value);
    return false;
}

static void conclude(struct token_chore *chore, bool succeeded)
{
    bool destroying = chore->stage == STAGE_DESTROYING && !chore->inherited;
    if (destroying && !succeeded && !chore->then_create && should_destroy_again(chore)) {
        timer_start(&chore->again, DESTROY_AGAIN_NS * (chore->tries < 20 ? chore->tries : 20));
        return;
    }
    bool creating = chore->entry.chore == STAGE_MAKING && is_created(chore->life);
    /* One that is to be destroyed stays marked, lest a later daemon lend it. */
    if (succeeded && !chore->inherited)
        chore->entry.chore = 0;
    else
        chore->entry.chore = STAGE_DESTROYING;
    chore->entry.command = (struct identity){.pid = -1};
    if (destroying && succeeded)
        chore->entry = (struct journal_entry){0};
    if (chore->then_create) {
        chore->then_create = false;
        chore->stage = STAGE_MAKING;
        if (!launch(chore))
            end(chore, false);
        return;
    }
    if (creating)
        succeeded = take_value(chore, succeeded && !chore->inherited) && succeeded;
    else
        record(chore);
    end(chore, succeeded && !chore->inherited);
}

/* While one is being created, the entry may still have its undestroyed predecessor. */
static const char *value_of(const struct token_chore *chore)
{
    return key_of(chore->life, chore->stage) == SB_SET_CREATE ? "" : chore->entry.value;
}

static void on_command_done(struct command *command, const struct sb_error *failure)
{
    struct token_chore *chore = CONTAINER_OF(command, struct token_chore, command);
    commands_running -= !chore->inherited;
    if (failure) {
        struct sb_error cause = *failure;
        if (*value_of(chore))
            sb_fail(&cause, 0, "for '%.40s', %s", chore->entry.value, failure->text);
        lifecycle_explain(chore->life, &cause);
    }
    conclude(chore, !failure);
}

/* One that cannot start while others have the descriptors or the processes has not had its try. */
static void destroy_again(struct timer *timer)
{
    struct token_chore *chore = CONTAINER_OF(timer, struct token_chore, again);
    if (launch(chore))
        return;
    if (commands_running)
        timer_start(timer, LAUNCH_AGAIN_NS);
    else
        conclude(chore, false);
}

static int open_output(const struct token_chore *chore, enum sb_key key)
{
    if (key != SB_SET_CREATE)
        return open("/dev/null", O_WRONLY | O_CLOEXEC);
    return openat(store.pools, output_of(chore).text,
                  O_WRONLY | O_CREAT | O_TRUNC | O_APPEND | O_CLOEXEC, KEPT_FILE_MODE);
}

/* The value goes in the environment, never in the shell's text. */
static bool launch(struct token_chore *chore)
{
    const struct pool *pool = chore->life->pool;
    enum sb_key key = key_of(chore->life, chore->stage);
    const char *own_name = pool->settings.text[SB_SET_ENV];
    char variables[4][SB_NAME_SIZE + SB_VALUE_SIZE];
    snprintf(variables[0], sizeof(variables[0]), "SLOTBAG_POOL=%s", pool->name);
    snprintf(variables[1], sizeof(variables[1]), "SLOTBAG_INDEX=%u", chore->index);
    snprintf(variables[2], sizeof(variables[2]), "SLOTBAG_VALUE=%s", value_of(chore));
    snprintf(variables[3], sizeof(variables[3]), "%s=%s", own_name ? own_name : "",
             value_of(chore));
    char *list[] = {variables[0], variables[1], variables[2], own_name ? variables[3] : NULL, NULL};

    chore->command = (struct command){.on_done = on_command_done,
                                      .name = sb_setting_table[key].name,
                                      .pidfd.fd = -1,
                                      .errors = -1};
    struct sb_error error;
    SB_AUTO_CLOSE int output = open_output(chore, key);
    int rc = output < 0 ? sb_fail_errno(&error, "cannot start %s", chore->command.name) : 0;
    chore->entry.chore = chore->stage;
    chore->entry.command = (struct identity){0};
    if (rc == 0 && !record(chore))
        return false;
    if (rc == 0)
        rc = command_start(&chore->command,
                           pool->settings.text[key] ? pool->settings.text[key] : ":",
                           environments_for(&pool->environments, key), list, output,
                           (int64_t)pool->settings.number[SB_SET_COMMAND_TIMEOUT], &error);
    if (rc < 0)
        lifecycle_explain(chore->life, &error);
    chore->entry.command = rc < 0 ? (struct identity){.pid = -1} : chore->command.identity;
    record(chore);
    commands_running += rc == 0;
    return rc == 0;
}

static struct token_chore *new_chore(struct lifecycle *life, uint32_t index, enum stage stage,
                                     const struct journal_entry *entry)
{
    struct token_chore *chore = malloc(sizeof(*chore));
    if (chore)
        *chore = (struct token_chore){.life = life,
                                      .index = index,
                                      .stage = stage,
                                      .entry = *entry,
                                      .again.on_time = destroy_again};
    else
        lifecycle_explain(life, &(struct sb_error){"the daemon is out of memory"});
    life->assets[index].chore = chore;
    return chore;
}

static enum chore_result start(struct lifecycle *life, uint32_t index, enum stage stage)
{
    struct pool *pool = life->pool;
    struct journal_entry entry = journal_read(life->journal, index);
    bool nothing_to_destroy = stage == STAGE_DESTROYING && !entry.made;
    if (nothing_to_destroy || !pool->settings.text[key_of(life, stage)]) {
        if (stage == STAGE_DESTROYING && (entry.made || entry.chore))
            erase_entry(life, index);
        return CHORE_DONE;
    }
    if (pool->settings.kind == SB_GIVEN_TOKEN_POOL)
        supply_value(pool, index, entry.value);
    else if (!is_created(life))
        snprintf(entry.value, sizeof(entry.value), "%u", index);
    bool destroy_first = is_created(life) && stage == STAGE_MAKING && entry.made &&
                         pool->settings.text[SB_SET_DESTROY];
    if (is_created(life) && stage == STAGE_MAKING && !destroy_first)
        entry = (struct journal_entry){0};
    if (!pool_is_open(pool) && stage != STAGE_DESTROYING)
        return CHORE_DONE; /* it is about to be destroyed */
    if (stage == STAGE_DESTROYING)
        entry.revoked |= life->policy.things[index].fate == FATE_ABANDONED;
    struct token_chore *chore =
        new_chore(life, index, destroy_first ? STAGE_DESTROYING : stage, &entry);
    if (chore)
        chore->then_create = destroy_first;
    if (chore && launch(chore))
        return CHORE_STARTED;
    if (chore && stage == STAGE_DESTROYING) {
        timer_start(&chore->again, LAUNCH_AGAIN_NS);
        return CHORE_STARTED;
    }
    free(chore);
    life->assets[index].chore = NULL;
    return CHORE_FAILED;
}

static void adopt(struct lifecycle *life, uint32_t index, uint64_t word)
{
    struct journal_entry entry = journal_read(life->journal, index);
    bool circulating = sb_word_state(word) != SB_PARKED;
    if (circulating || (entry.made && !entry.chore)) {
        int64_t age_ns = entry.made ? sb_now_ns() - entry.made_ns : 0;
        lifecycle_adopt_sound(life, index, word, age_ns > 0 ? age_ns : 0);
        return;
    }
    struct token_chore *chore = entry.chore ? new_chore(life, index, STAGE_CHECKING, &entry) : NULL;
    if (!chore)
        return;
    chore->inherited = true;
    chore->command =
        (struct command){.on_done = on_command_done, .name = "an earlier daemon's command"};
    command_resume(&chore->command, &entry.command,
                   (int64_t)life->pool->settings.number[SB_SET_COMMAND_TIMEOUT]);
    life->policy.things[index].stage = STAGE_CHECKING; /* which will fail */
}

static void let_go(struct lifecycle *life, uint32_t index)
{
    SB_AUTO_FREE struct token_chore *chore = life->assets[index].chore;
    if (!chore)
        return;
    timer_stop(&chore->again);
    command_let_go(&chore->command);
}

void tokens_retry_destroying(struct pool *pool)
{
    struct lifecycle *life = pool->life;
    for (uint32_t index = 0; life && is_created(life) && index < life->policy.count; index++)
        if (is_undestroyed(life, index))
            lifecycle_adopt_sound(life, index, 0, 0);
}

uint32_t tokens_list_undestroyed(const struct pool *pool, char *list, size_t size)
{
    const struct lifecycle *life = pool->life;
    uint32_t count = 0;
    size_t used = 0;
    for (uint32_t index = 0; life && is_created(life) && index < life->policy.count; index++) {
        if (!is_undestroyed(life, index))
            continue;
        struct journal_entry entry = journal_read(life->journal, index);
        if (used < size)
            used += (size_t)snprintf(list + used, size - used, "%s'%s'", count ? ", " : "",
                                     entry.value);
        count++;
    }
    return count;
}

const struct maker token_maker = {
    .start = start, .adopt = adopt, .let_go = let_go, .keeps_journal = true};
