#include "shm/settings.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "shm/clock.h"
#include "shm/quantity.h"
#include "shm/text.h"
#include "shm/values.h"

#define SPACE " \t\r\n"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
#define DIGITS "0123456789"
#define MAX_POOL_BYTES (UINT64_C(1) << 44)
#define MAX_TIME_NS (INT64_C(365) * 86400 * SB_SECOND)

const struct sb_setting sb_vocabulary[SB_KEY_COUNT] = {
    [SB_SET_SLOTS] = {"slots", "N", NULL, "how many slots", SB_FORM_NUMBER, 1, SB_MAX_SLOTS},
    [SB_SET_SIZE] = {"size", "SIZE", NULL, "each slot is a buffer of this size, such as 64K",
                     SB_FORM_SIZE, 1, MAX_POOL_BYTES},
    [SB_SET_VALUES] = {"values", "LIST", NULL, "each slot is one of these: 0,1,2 or 9000-9015",
                       SB_FORM_VALUES, 0, 0},
    [SB_SET_ENV] = {"env", "NAME", NULL, "the variable in which a job gets its values",
                    SB_FORM_VARIABLE, 0, 0},
    [SB_SET_FAIR] = {"fair", "eventual|strict", "eventual", "strict is first come, first served",
                     SB_FORM_CHOICE, 0, 0},
    [SB_SET_PATIENCE] = {"patience", "TIME", "1ms", "how long a waiter may be overtaken",
                         SB_FORM_TIME, 0, MAX_TIME_NS},
    [SB_SET_USER] = {"user", "USER", NULL, "the pool's user, if not the daemon's", SB_FORM_TEXT, 0,
                     0},
    [SB_SET_GROUP] = {"group", "GROUP", NULL, "the pool's group", SB_FORM_TEXT, 0, 0},
    [SB_SET_MODE] = {"mode", "OCTAL", NULL,
                     "who may see (4) and use (6) it; 600, or 660 with a group", SB_FORM_MODE, 0,
                     0777},
};

static bool is_named(const struct sb_setting *setting, const char *name, size_t length)
{
    if (strlen(setting->name) != length)
        return false;
    for (size_t i = 0; i < length; i++) {
        int letter = name[i] >= 'A' && name[i] <= 'Z' ? name[i] | 0x20 : name[i];
        if ((letter == '-' ? '_' : letter) != setting->name[i])
            return false;
    }
    return true;
}

static const char *trim(const char *text, size_t *length)
{
    for (; *length && strchr(SPACE, *text); (*length)--)
        text++;
    while (*length && strchr(SPACE, text[*length - 1]))
        (*length)--;
    return text;
}

int sb_settings_key(const char *name, size_t length, struct sb_error *error)
{
    name = trim(name, &length);
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (is_named(&sb_vocabulary[key], name, length))
            return key;
    return sb_fail(error, -EINVAL, "unknown setting '%.*s'; `slotbag --help` lists them",
                   (int)(length < 64 ? length : 64), name);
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
        return sb_fail(error, -EINVAL, "%s: must be at least %" PRIu64 ", not %.64s", setting->name,
                       setting->least, text);
    if (rc == 0 && *number <= setting->most)
        return 0;
    struct sb_words most = setting->form == SB_FORM_SIZE ? sb_size_words(setting->most)
                                                         : sb_time_words((int64_t)setting->most);
    if (setting->form == SB_FORM_NUMBER)
        snprintf(most.text, sizeof(most.text), "%" PRIu64, setting->most);
    return sb_fail(error, -EINVAL, "%s: %.64s is too large; the limit is %s", setting->name, text,
                   most.text);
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
        if (length < SB_NAME_SIZE && strspn(text, LETTERS DIGITS "_") == length &&
            !strchr(DIGITS, *text))
            return 0;
        return sb_fail(error, -EINVAL, "%s: '%.64s' is not the name of an environment variable",
                       setting->name, text);
    case SB_FORM_TEXT:
        return 0;
    default:
        return parse_quantity(setting, text, number, error);
    }
}

int sb_settings_put(struct sb_settings *settings, enum sb_key key, const char *value,
                    struct sb_error *error)
{
    const struct sb_setting *setting = &sb_vocabulary[key];
    size_t length = strlen(value);
    value = trim(value, &length);
    char *text = strndup(value, length);
    if (!text)
        return sb_fail_errno(error, "%s", setting->name);
    uint64_t number = 0;
    int rc = parse(setting, text, &number, error);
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
    char *const *text = settings->text;
    uint64_t *number = settings->number;
    if (text[SB_SET_VALUES] && text[SB_SET_SIZE])
        return sb_fail(error, -EINVAL, "size: a pool has buffers (size) or values, not both");
    if (text[SB_SET_VALUES]) {
        if (text[SB_SET_SLOTS] && number[SB_SET_SLOTS] != number[SB_SET_VALUES])
            return sb_fail(error, -EINVAL,
                           "slots: is %s, but there are %" PRIu64 " values; leave slots out",
                           text[SB_SET_SLOTS], number[SB_SET_VALUES]);
        number[SB_SET_SLOTS] = number[SB_SET_VALUES];
        settings->kind = SB_TOKEN_POOL;
        return 0;
    }
    if (!text[SB_SET_SLOTS])
        return sb_fail(error, -EINVAL, "slots: a pool needs slots or values");
    settings->kind = text[SB_SET_SIZE] ? SB_BUFFER_POOL : SB_COUNT_POOL;
    if (number[SB_SET_SIZE] * number[SB_SET_SLOTS] / number[SB_SET_SLOTS] != number[SB_SET_SIZE] ||
        number[SB_SET_SIZE] * number[SB_SET_SLOTS] > MAX_POOL_BYTES)
        return sb_fail(error, -EINVAL, "size: %s slots of %s are too large; the limit is %s in all",
                       text[SB_SET_SLOTS], text[SB_SET_SIZE], sb_size_words(MAX_POOL_BYTES).text);
    return 0;
}

int sb_settings_finish(struct sb_settings *settings, struct sb_error *error)
{
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (!settings->text[key] && sb_vocabulary[key].fallback)
            parse(&sb_vocabulary[key], sb_vocabulary[key].fallback, &settings->number[key], error);
    if (!settings->text[SB_SET_MODE])
        settings->number[SB_SET_MODE] = settings->text[SB_SET_GROUP] ? 0660 : 0600;
    return find_kind(settings, error);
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
    enum sb_form form = sb_vocabulary[key].form;
    if (form != SB_FORM_VALUES && form != SB_FORM_VARIABLE && form != SB_FORM_TEXT)
        return a->number[key] == b->number[key];
    if (!a->text[key] || !b->text[key])
        return a->text[key] == b->text[key];
    return form == SB_FORM_VALUES ? sb_values_are_same(a->text[key], b->text[key])
                                  : !strcmp(a->text[key], b->text[key]);
}

int sb_settings_pack(const struct sb_settings *settings, char **packed, struct sb_error *error)
{
    size_t length = 0;
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (settings->text[key])
            length += strlen(sb_vocabulary[key].name) + strlen(settings->text[key]) + 2;
    if (length > SB_SETTINGS_SIZE)
        return sb_fail(error, -EINVAL, "the settings take %s, and the limit is %s",
                       sb_size_words(length).text, sb_size_words(SB_SETTINGS_SIZE).text);
    char *end = malloc(length + 1);
    if (!end)
        return sb_fail_errno(error, "settings");
    *packed = end;
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (settings->text[key])
            end += sprintf(end, "%s=%s", sb_vocabulary[key].name, settings->text[key]) + 1;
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
    if (strspn(name, LETTERS DIGITS "_.-") != length || *name == '.' || *name == '-')
        return sb_fail(error, -EINVAL,
                       "the pool name '%s' may have only ASCII letters, digits and '_', and after "
                       "the first also '.' and '-'",
                       name);
    return 0;
}

const char *sb_kind_name(enum sb_kind kind)
{
    static const char *const names[] = {
        [SB_COUNT_POOL] = "count", [SB_BUFFER_POOL] = "buffers", [SB_TOKEN_POOL] = "tokens"};
    return kind < sizeof(names) / sizeof(names[0]) ? names[kind] : "unknown";
}
