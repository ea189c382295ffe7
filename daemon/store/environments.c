#include "daemon/store/environments.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "common/address.h"

#define PASSWORD_VARIABLE "PGPASSWORD"

static const enum sb_key commands[COMMAND_COUNT] = {SB_SET_CREATE, SB_SET_VALIDATE, SB_SET_RESET,
                                                    SB_SET_DESTROY, SB_SET_CONNECT};

const struct sb_environment *environments_for(const struct environments *all, enum sb_key command)
{
    size_t at = 0;
    while (at < COMMAND_COUNT - 1 && commands[at] != command)
        at++;
    return &all->each[at];
}

static void drop_variable(struct sb_environment *environment, const char *name)
{
    for (char *value = NULL; (value = sb_environment_get(environment, name));) {
        char *start = value - strlen(name) - 1;
        char *next = value + strlen(value) + 1;
        memmove(start, next, (size_t)(environment->bytes + environment->length - next));
        environment->length -= (uint32_t)(next - start);
    }
}

int environments_set(struct environments *all, const struct sb_settings *settings,
                     const struct sb_environment *environment, struct sb_error *error)
{
    if (environment->length && environment->bytes[environment->length - 1])
        return sb_fail(error, -EINVAL, "the environment is cut short");
    for (size_t at = 0; environment->length && at < COMMAND_COUNT; at++) {
        if (!sb_setting_has_command(settings, commands[at]))
            continue;
        char *copy = malloc(environment->length);
        if (!copy)
            return sb_fail(error, -ENOMEM, "the daemon is out of memory");
        free(all->each[at].bytes);
        all->each[at] = (struct sb_environment){
            memcpy(copy, environment->bytes, environment->length), environment->length};
        if (commands[at] == SB_SET_CONNECT)
            drop_variable(&all->each[at], PASSWORD_VARIABLE);
    }
    return 0;
}

int environments_lend_password(struct sb_settings *settings,
                               const struct sb_environment *environment, struct sb_error *error)
{
    char *const *text = settings->text;
    if (!text[SB_SET_CONNECT] || sb_address_protocol(text[SB_SET_CONNECT]) != SB_POSTGRES ||
        text[SB_SET_PASSWORD] || text[SB_SET_PASSWORD_FILE])
        return 0;
    const char *password = sb_environment_get(environment, PASSWORD_VARIABLE);
    return password && *password ? sb_settings_put(settings, SB_SET_PASSWORD, password, error) : 0;
}

struct environments environments_merged(const struct environments *old,
                                        const struct environments *changed)
{
    struct environments merged = *old;
    for (size_t at = 0; at < COMMAND_COUNT; at++)
        if (changed->each[at].length)
            merged.each[at] = changed->each[at];
    return merged;
}

void environments_take(struct environments *all, struct environments *changed)
{
    for (size_t at = 0; at < COMMAND_COUNT; at++) {
        if (!changed->each[at].length)
            continue;
        free(all->each[at].bytes);
        all->each[at] = changed->each[at];
        changed->each[at] = (struct sb_environment){0};
    }
}

void environments_free(struct environments *all)
{
    for (size_t at = 0; at < COMMAND_COUNT; at++)
        free(all->each[at].bytes);
    *all = (struct environments){0};
}
