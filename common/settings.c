#include "common/settings.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/cleanup.h"
#include "common/endpoint.h"
#include "common/list.h"
#include "common/quantity.h"
#include "common/text.h"
#include "common/values.h"

static bool is_named(const struct sb_setting *setting, const char *name, size_t length)
{
    if (strlen(setting->name) != length)
        return false;
    for (size_t i = 0; i < length; i++) {
        int c = name[i] >= 'A' && name[i] <= 'Z' ? name[i] | 0x20 : name[i];
        if ((c == '-' ? '_' : c) != setting->name[i])
            return false;
    }
    return true;
}

int sb_settings_key(const char *name, size_t length, struct sb_error *error)
{
    name = sb_trim(name, &length);
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (is_named(&sb_setting_table[key], name, length))
            return key;
    return sb_fail(error, -EINVAL, "unknown setting '%.*s'; `slotbag --help` lists them",
                   (int)(length < 64 ? length : 64), name);
}

static struct sb_short_text bound_text(const struct sb_setting *setting, uint64_t bound)
{
    struct sb_short_text words =
        setting->form == SB_FORM_SIZE ? sb_size_text(bound) : sb_time_text((int64_t)bound);

    if (setting->form == SB_FORM_NUMBER)
        snprintf(words.text, sizeof(words.text), "%" PRIu64, bound);
    return words;
}

static int parse_quantity(const struct sb_setting *setting, const char *text, uint64_t *number,
                          struct sb_error *error)
{
    static const struct {
        enum sb_quantity kind;
        const char *example;
    } forms[] = {
        [SB_FORM_NUMBER] = {SB_PLAIN_NUMBER, "a whole number"},
        [SB_FORM_SIZE] = {SB_BYTES, "a size, such as 4096, 64K or 1GiB"},
        [SB_FORM_TIME] = {SB_DURATION, "a time with its unit, such as 250ms, 1.5s or 10m"},
    };
    int rc = sb_parse_quantity(text, forms[setting->form].kind, number);
    if (rc == -EINVAL)
        return sb_fail(error, rc, "%s: '%.64s' is not %s", setting->name, text,
                       forms[setting->form].example);
    if (rc == 0 && *number < setting->least)
        return sb_fail(error, -EINVAL, "%s: must be at least %s, not %.64s", setting->name,
                       bound_text(setting, setting->least).text, text);
    if (rc == 0 && *number <= setting->most)
        return 0;
    return sb_fail(error, -EINVAL, "%s: %.64s is too large; the limit is %s", setting->name, text,
                   bound_text(setting, setting->most).text);
}

static int parse_choice(const struct sb_setting *setting, const char *text, uint64_t *number,
                        struct sb_error *error)
{
    *number = 0;
    for (const char *choice = setting->argument; *choice; (*number)++) {
        size_t length = strcspn(choice, "|");
        if (strlen(text) == length && !strncasecmp(text, choice, length))
            return 0;
        choice += length + (choice[length] == '|');
    }
    return sb_fail(error, -EINVAL, "%s: '%.64s' is not one of %s", setting->name, text,
                   setting->argument);
}

static int parse_names(const struct sb_setting *setting, const char *text, uint64_t *number,
                       struct sb_error *error)
{
    char names[SB_MAX_QUEUES][SB_QUEUE_NAME_SIZE];
    struct sb_values list = {.rest = text};
    struct sb_error ignored;
    int rc = 0;
    for (*number = 0; (rc = sb_values_next(&list, &ignored)) == 1; (*number)++) {
        if (*number == SB_MAX_QUEUES)
            return sb_fail(error, -EINVAL, "%s: a pool has at most %u", setting->name,
                           SB_MAX_QUEUES);
        if (sb_check_name(list.value, &ignored) < 0)
            break;
        for (uint64_t i = 0; i < *number; i++)
            if (!strcmp(names[i], list.value))
                return sb_fail(error, -EINVAL, "%s: '%.64s' is there twice", setting->name,
                               list.value);
        memcpy(names[*number], list.value, SB_QUEUE_NAME_SIZE);
    }
    if (rc == 0)
        return 0;
    return sb_fail(error, -EINVAL,
                   "%s: '%.64s' is not a list of names like a pool's, such as frames,results",
                   setting->name, text);
}

int sb_parse_switch(const char *text)
{
    static const char *const words[] = {"no", "yes", "off", "on", "false", "true", "0", "1"};
    for (size_t i = 0; i < SB_LENGTH(words); i++)
        if (!strcasecmp(text, words[i]))
            return (int)(i % 2);
    return -EINVAL;
}

static int parse(const struct sb_setting *setting, const char *text, uint64_t *number,
                 struct sb_error *error)
{
    size_t length = strlen(text);
    if (!length)
        return sb_fail(error, -EINVAL, "%s: the value is missing", setting->name);
    switch (setting->form) {
    case SB_FORM_CHOICE:
        return parse_choice(setting, text, number, error);
    case SB_FORM_MODE:
        *number = strtoull(text, NULL, 8);
        if (strspn(text, "01234567") == length && *number <= setting->most)
            return 0;
        return sb_fail(error, -EINVAL, "%s: '%.64s' is not an octal mode, such as 660",
                       setting->name, text);
    case SB_FORM_VALUES: {
        int count = sb_values_count(text, error);
        *number = (uint64_t)count;
        return count < 0 ? count : 0;
    }
    case SB_FORM_VARIABLE:
        if (length < SB_NAME_SIZE && strspn(text, SB_ALPHANUMERIC "_") == length &&
            !strchr(SB_DIGITS, *text))
            return 0;
        return sb_fail(error, -EINVAL, "%s: '%.64s' is not the name of an environment variable",
                       setting->name, text);
    case SB_FORM_NAMES:
        return parse_names(setting, text, number, error);
    case SB_FORM_SWITCH:
        *number = sb_parse_switch(text) == 1;
        if (sb_parse_switch(text) >= 0)
            return 0;
        return sb_fail(error, -EINVAL, "%s: '%.64s' is neither yes nor no", setting->name, text);
    case SB_FORM_ADDRESS:
        return sb_parse_endpoint(text, &(struct sb_endpoint){0}, error);
    case SB_FORM_PATH:
        if (*text == '/')
            return 0;
        return sb_fail(error, -EINVAL,
                       "%s: '%.64s' must be an absolute path, since the daemon reads it",
                       setting->name, text);
    case SB_FORM_BYTES:
        return sb_parse_bytes(setting->name, text, "", &(struct sb_bytes){0}, error);
    case SB_FORM_COMMAND:
    case SB_FORM_TEXT:
        return 0;
    default:
        return parse_quantity(setting, text, number, error);
    }
}

static bool is_list(const struct sb_setting *setting)
{
    return setting->form == SB_FORM_VALUES || setting->form == SB_FORM_NAMES;
}

static int copy_text(const struct sb_setting *setting, const char *value, char **text,
                     struct sb_error *error)
{
    size_t length = strlen(value);
    value = sb_trim(value, &length);
    if (!length || !is_list(setting)) {
        *text = strndup(value, length);
        return *text ? 0 : sb_fail_errno(error, "%s", setting->name);
    }
    enum sb_list_of of = setting->form == SB_FORM_NAMES ? SB_LIST_OF_NAMES : SB_LIST_OF_VALUES;
    int rc = sb_list_rewrite(value, of, text, error);
    return rc < 0 ? sb_fail(error, rc, "%s: %s", setting->name, error->text) : 0;
}

int sb_settings_put(struct sb_settings *settings, enum sb_key key, const char *value,
                    struct sb_error *error)
{
    const struct sb_setting *setting = &sb_setting_table[key];
    char *text = NULL;
    int rc = copy_text(setting, value, &text, error);
    if (rc < 0)
        return rc;
    uint64_t number = 0;
    rc = parse(setting, text, &number, error);
    if (rc == 0 && settings->text[key] && strcmp(settings->text[key], text) != 0)
        rc = sb_fail(error, -EINVAL, "%s: given twice, as '%.64s' and as '%.64s'", setting->name,
                     settings->text[key], text);
    if (rc < 0) {
        free(text);
        return rc;
    }
    free(settings->text[key]);
    settings->text[key] = text;
    settings->number[key] = number;
    return 0;
}

int sb_settings_put_pair(struct sb_settings *settings, const char *pair, struct sb_error *error)
{
    const char *equals = strchr(pair, '=');
    if (!equals)
        return sb_fail(error, -EINVAL, "setting '%.64s' is not of the form key=value", pair);
    int key = sb_settings_key(pair, (size_t)(equals - pair), error);
    return key < 0 ? key : sb_settings_put(settings, (enum sb_key)key, equals + 1, error);
}

static int find_kind(struct sb_settings *settings, struct sb_error *error)
{
    const char *chosen = NULL;
    settings->kind = SB_DEFAULT_KIND;
    for (size_t i = 0; i < SB_LENGTH(sb_kind_settings); i++) {
        const char *name = sb_setting_table[sb_kind_settings[i].key].name;
        if (!settings->text[sb_kind_settings[i].key])
            continue;
        if (chosen)
            return sb_fail(error, -EINVAL, "%s: a pool has %s or %s, not both", name, name, chosen);
        chosen = name;
        settings->kind = sb_kind_settings[i].kind;
    }
    return 0;
}

static int count_slots(struct sb_settings *settings, struct sb_error *error)
{
    char *const *text = settings->text;
    uint64_t *number = settings->number;
    if (text[SB_SET_VALUES] && text[SB_SET_SLOTS] && number[SB_SET_SLOTS] != number[SB_SET_VALUES])
        return sb_fail(error, -EINVAL,
                       "slots: is %s, but there are %" PRIu64 " values; leave slots out",
                       text[SB_SET_SLOTS], number[SB_SET_VALUES]);
    if (text[SB_SET_VALUES])
        number[SB_SET_SLOTS] = number[SB_SET_VALUES];
    else if (!text[SB_SET_SLOTS])
        return sb_fail(error, -EINVAL, "slots: a pool needs slots or values");
    if (number[SB_SET_SIZE] > SB_MAX_POOL_BYTES / number[SB_SET_SLOTS])
        return sb_fail(error, -EINVAL, "size: %s slots of %s are too large; the limit is %s in all",
                       text[SB_SET_SLOTS], text[SB_SET_SIZE], sb_size_text(SB_MAX_POOL_BYTES).text);
    const struct sb_kind_traits *kind = sb_kind_traits(settings->kind);
    if (kind->max_slots && number[SB_SET_SLOTS] > kind->max_slots)
        return sb_fail(error, -EINVAL, "slots: a pool has at most %u %s", kind->max_slots,
                       kind->name);
    return 0;
}

bool sb_settings_can_check(const struct sb_settings *settings)
{
    return settings->text[SB_SET_VALIDATE] || settings->text[SB_SET_PING_SEND] ||
           settings->number[SB_SET_PROTOCOL] != SB_NO_PROTOCOL;
}

bool sb_settings_revoke_tokens(const struct sb_settings *settings)
{
    return settings->text[SB_SET_DESTROY] && settings->number[SB_SET_ABANDON_AFTER];
}

/* A setting that could have no effect is a mistake, and is not passed over in silence. */
static int check_companions(const struct sb_settings *settings, struct sb_error *error)
{
    char *const *text = settings->text;
    const uint64_t *number = settings->number;
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (text[key] && sb_setting_table[key].kinds &&
            !(sb_setting_table[key].kinds >> settings->kind & 1))
            return sb_fail(error, -EINVAL, "%s: does not apply to %s%s", sb_setting_table[key].name,
                           sb_kind_traits(settings->kind)->is_singular ? "a " : "",
                           sb_kind_name(settings->kind));
    bool in_handshake =
        text[SB_SET_HANDSHAKE_SEND] && strstr(text[SB_SET_HANDSHAKE_SEND], SB_PASSWORD_PLACEHOLDER);
    bool can_check = sb_settings_can_check(settings);
    const struct {
        enum sb_key key;
        bool is_met;
        const char *needs;
    } rules[] = {
        {SB_SET_DESTROY, text[SB_SET_CREATE], "create"},
        {SB_SET_REDELIVER, text[SB_SET_QUEUES], "queues"},
        {SB_SET_VALIDATE_ON_RETURN, can_check || !number[SB_SET_VALIDATE_ON_RETURN],
         "validate, protocol or ping_send"},
        {SB_SET_PING_SEND, text[SB_SET_PING_EXPECT], "ping_expect"},
        {SB_SET_PING_EXPECT, text[SB_SET_PING_SEND], "ping_send"},
        {SB_SET_HANDSHAKE_SEND, text[SB_SET_HANDSHAKE_EXPECT], "handshake_expect"},
        {SB_SET_HANDSHAKE_SEND, !in_handshake || text[SB_SET_PASSWORD_FILE], "password_file"},
        {SB_SET_PASSWORD_FILE, in_handshake || number[SB_SET_PROTOCOL],
         "protocol, or " SB_PASSWORD_PLACEHOLDER " in handshake_send"},
        {SB_SET_PASSWORD_FILE, number[SB_SET_PROTOCOL] != SB_MEMCACHED || text[SB_SET_USERNAME],
         "username"},
        {SB_SET_USERNAME, text[SB_SET_PASSWORD_FILE] && number[SB_SET_PROTOCOL],
         "protocol and password_file"},
        {SB_SET_MIN_IDLE, number[SB_SET_MIN_IDLE] <= number[SB_SET_SLOTS],
         "at least as many slots"},
        {SB_SET_MAX_IDLE, number[SB_SET_MIN_IDLE] <= number[SB_SET_MAX_IDLE],
         "to be at least min_idle"},
    };
    for (size_t i = 0; i < SB_LENGTH(rules); i++)
        if (text[rules[i].key] && !rules[i].is_met)
            return sb_fail(error, -EINVAL, "%s: needs %s", sb_setting_table[rules[i].key].name,
                           rules[i].needs);
    return 0;
}

bool sb_settings_have_lifecycle(const struct sb_settings *settings)
{
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (settings->text[key] && sb_setting_table[key].is_lifecycle)
            return true;
    return sb_kind_traits(settings->kind)->is_made;
}

int sb_settings_finish(struct sb_settings *settings, struct sb_error *error)
{
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (!settings->text[key] && sb_setting_table[key].fallback)
            parse(&sb_setting_table[key], sb_setting_table[key].fallback, &settings->number[key],
                  error);
    if (!settings->text[SB_SET_MODE])
        settings->number[SB_SET_MODE] = settings->text[SB_SET_GROUP] ? 0660 : 0600;
    int rc = find_kind(settings, error);
    if (rc == 0)
        rc = count_slots(settings, error);
    return rc < 0 ? rc : check_companions(settings, error);
}

void sb_settings_free(struct sb_settings *settings)
{
    for (int key = 0; key < SB_KEY_COUNT; key++)
        free(settings->text[key]);
    *settings = (struct sb_settings){0};
}

int sb_settings_inherit(struct sb_settings *change, const struct sb_settings *old,
                        struct sb_error *error)
{
    for (int key = 0; key < SB_KEY_COUNT; key++) {
        bool superseded = key == SB_SET_SLOTS && change->text[SB_SET_VALUES];
        int rc = change->text[key] || !old->text[key] || superseded
                     ? 0
                     : sb_settings_put(change, (enum sb_key)key, old->text[key], error);
        if (rc < 0)
            return rc;
    }
    change->origin = old->origin;
    return sb_settings_finish(change, error);
}

bool sb_settings_any(const struct sb_settings *settings)
{
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (settings->text[key])
            return true;
    return false;
}

bool sb_settings_agree(const struct sb_settings *a, const struct sb_settings *b, enum sb_key key)
{
    const struct sb_setting *setting = &sb_setting_table[key];
    if (key == SB_SET_MAX_IDLE && !a->text[key] != !b->text[key])
        return false; /* 0 is not the default */
    if (setting->by_number)
        return a->number[key] == b->number[key];
    if (!a->text[key] || !b->text[key])
        return a->text[key] == b->text[key];
    return is_list(setting) ? sb_values_are_same(a->text[key], b->text[key])
                            : !strcmp(a->text[key], b->text[key]);
}

int sb_settings_pack(const struct sb_settings *settings, char **packed, struct sb_error *error)
{
    size_t length = 0;
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (settings->text[key])
            length += strlen(sb_setting_table[key].name) + strlen(settings->text[key]) + 2;
    if (length > SB_SETTINGS_SIZE)
        return sb_fail(error, -EINVAL, "the settings take %s, and the limit is %s",
                       sb_size_text(length).text, sb_size_text(SB_SETTINGS_SIZE).text);
    char *end = malloc(length + 1);
    if (!end)
        return sb_fail_errno(error, "settings");
    *packed = end;
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (settings->text[key])
            end += sprintf(end, "%s=%s", sb_setting_table[key].name, settings->text[key]) + 1;
    return (int)length;
}

int sb_settings_unpack(struct sb_settings *settings, const char *packed, size_t length,
                       struct sb_error *error)
{
    if (length && packed[length - 1])
        return sb_fail(error, -EINVAL, "the settings are cut short");
    int rc = 0;
    for (size_t at = 0; rc == 0 && at < length; at += strlen(packed + at) + 1)
        rc = sb_settings_put_pair(settings, packed + at, error);
    return rc;
}

int sb_check_name(const char *name, struct sb_error *error)
{
    if (!name || !*name)
        return sb_fail(error, -EINVAL, "the pool's name is empty");
    size_t length = strlen(name);
    if (length >= SB_NAME_SIZE)
        return sb_fail(error, -EINVAL, "the pool name '%.32s...' is longer than %u bytes", name,
                       SB_NAME_SIZE - 1);
    if (strstr(name, "..") || strchr(name, '/'))
        return sb_fail(error, -EINVAL, "the pool name '%s' must not contain '/' or '..'", name);
    if (strspn(name, SB_ALPHANUMERIC "_.-") != length || *name == '.' || *name == '-')
        return sb_fail(error, -EINVAL,
                       "the pool name '%s' may have only ASCII letters, digits and '_', and after "
                       "the first also '.' and '-'",
                       name);
    return 0;
}
