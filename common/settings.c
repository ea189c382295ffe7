#include "common/settings.h"

#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/address.h"
#include "common/cleanup.h"
#include "common/cluster_address.h"
#include "common/endpoint.h"
#include "common/list.h"
#include "common/quantity.h"
#include "common/queue_bounds.h"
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
    struct sb_guess guess = {""};
    for (int key = 0; key < SB_KEY_COUNT; key++)
        sb_guess(&guess, name, length, sb_setting_table[key].name);
    return sb_fail(error, -EINVAL, "unknown setting '%.*s'%s", (int)(length < 64 ? length : 64),
                   sb_quote(name).text,
                   *guess.text ? guess.text : "; slotbag-settings(5) lists them");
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
        [SB_FORM_TIME] = {SB_DURATION, "a time with one unit, such as 250ms, 1.5s or 90m"},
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
                return sb_fail(error, -EINVAL, "%s: '%.64s' is listed twice", setting->name,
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

static int check_length(const struct sb_setting *setting, size_t length, struct sb_error *error)
{
    if (!setting->most || length <= setting->most)
        return 0;
    return sb_fail(error, -EINVAL, "%s: is longer than %" PRIu64 " bytes", setting->name,
                   setting->most);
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
    case SB_FORM_BOUNDS:
        return sb_bounds_parse(setting, text, error);
    case SB_FORM_SWITCH:
        *number = sb_parse_switch(text) == 1;
        if (sb_parse_switch(text) >= 0)
            return 0;
        return sb_fail(error, -EINVAL, "%s: '%.64s' is neither yes nor no", setting->name, text);
    case SB_FORM_ADDRESS:
        return sb_parse_endpoint(text, &(struct sb_endpoint){0}, error);
    case SB_FORM_CLUSTER:
        return sb_parse_cluster_address(text, &(struct sb_cluster_address){0}, error);
    case SB_FORM_PATH:
        if (*text == '/')
            return 0;
        return sb_fail(error, -EINVAL,
                       "%s: '%.64s' must be an absolute path, since the daemon reads it",
                       setting->name, text);
    case SB_FORM_BYTES:
        return sb_parse_bytes(setting->name, text, "", &(struct sb_bytes){0}, error);
    case SB_FORM_PASSWORD:
        *number = length;
        return check_length(setting, length, error);
    case SB_FORM_COMMAND:
    case SB_FORM_TEXT:
        return check_length(setting, length, error);
    default:
        return parse_quantity(setting, text, number, error);
    }
}

static int copy_text(const struct sb_setting *setting, const char *value, char **text,
                     struct sb_error *error)
{
    size_t length = strlen(value);
    if (setting->form != SB_FORM_PASSWORD)
        value = sb_trim(value, &length);
    if (!length || !sb_is_list(setting->form)) {
        *text = strndup(value, length);
        return *text ? 0 : sb_fail_errno(error, "%s", setting->name);
    }
    enum sb_list_of of = setting->form == SB_FORM_VALUES ? SB_LIST_OF_VALUES : SB_LIST_OF_NAMES;
    int rc = sb_list_rewrite(value, of, text, error);
    return rc < 0 ? sb_fail(error, rc, "%s: %s", setting->name, error->text) : 0;
}

static int put(struct sb_settings *settings, enum sb_key key, const char *value,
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
        rc = setting->is_secret
                 ? sb_fail(error, -EINVAL, "%s: given twice, with two values", setting->name)
                 : sb_fail(error, -EINVAL, "%s: given twice, as '%.64s' and as '%.64s'",
                           setting->name, settings->text[key], text);
    if (rc < 0) {
        sb_free_secret(text);
        return rc;
    }
    sb_free_secret(settings->text[key]);
    settings->text[key] = text;
    settings->number[key] = number;
    return 0;
}

int sb_settings_put(struct sb_settings *settings, enum sb_key key, const char *value,
                    struct sb_error *error)
{
    if (sb_setting_table[key].form != SB_FORM_ADDRESS)
        return put(settings, key, value, error);
    char *text = NULL;
    struct sb_address address = {0};
    int rc = copy_text(&sb_setting_table[key], value, &text, error);
    if (rc == 0)
        rc = sb_split_address(text, &address, error);
    if (rc == 0)
        rc = put(settings, key, address.rest, error);
    if (rc == 0 && address.username)
        rc = put(settings, SB_SET_USERNAME, address.username, error);
    if (rc == 0 && address.password)
        rc = put(settings, SB_SET_PASSWORD, address.password, error);
    if (rc == 0 && address.key_password)
        rc = put(settings, SB_SET_TLS_KEY_PASSWORD, address.key_password, error);
    sb_address_free(&address);
    sb_free_secret(text);
    return rc;
}

int sb_settings_unset(struct sb_settings *change, const char *names, struct sb_error *error)
{
    do {
        size_t length = strcspn(names, ",");
        int key = sb_settings_key(names, length, error);
        if (key < 0)
            return key;
        change->is_unset[key] = true;
        names += length;
    } while (*names++);
    return 0;
}

int sb_settings_put_pair(struct sb_settings *settings, const char *pair, struct sb_error *error)
{
    if (!strncmp(pair, SB_UNSET "=", strlen(SB_UNSET "=")))
        return sb_settings_unset(settings, pair + strlen(SB_UNSET "="), error);
    const char *equals = strchr(pair, '=');
    if (!equals)
        return sb_fail(error, -EINVAL, "setting '%s' is not of the form key=value",
                       sb_quote(pair).text);
    int key = sb_settings_key(pair, (size_t)(equals - pair), error);
    return key < 0 ? key : sb_settings_put(settings, (enum sb_key)key, equals + 1, error);
}

int sb_settings_finish(struct sb_settings *settings, struct sb_error *error)
{
    if (memchr(settings->is_unset, true, sizeof(settings->is_unset)))
        return sb_fail(error, -EINVAL, SB_UNSET ": applies only to changing a pool that exists");
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (!settings->text[key] && sb_setting_table[key].fallback)
            parse(&sb_setting_table[key], sb_setting_table[key].fallback, &settings->number[key],
                  error);
    if (!settings->text[SB_SET_MODE])
        settings->number[SB_SET_MODE] = settings->text[SB_SET_GROUP] ? 0660 : 0600;
    return sb_settings_combine(settings, error);
}

void sb_settings_free(struct sb_settings *settings)
{
    for (int key = 0; key < SB_KEY_COUNT; key++)
        sb_free_secret(settings->text[key]);
    *settings = (struct sb_settings){0};
}

int sb_settings_inherit(struct sb_settings *change, const struct sb_settings *old,
                        struct sb_error *error)
{
    for (int key = 0; key < SB_KEY_COUNT; key++) {
        if (change->is_unset[key] && change->text[key])
            return sb_fail(error, -EINVAL, "%s: it is both set and unset",
                           sb_setting_table[key].name);
        bool superseded =
            change->is_unset[key] || (key == SB_SET_SLOTS && change->text[SB_SET_VALUES]) ||
            (key == SB_SET_PASSWORD && change->text[SB_SET_PASSWORD_FILE]) ||
            (key == SB_SET_PASSWORD_FILE && change->text[SB_SET_PASSWORD]) ||
            (key == SB_SET_CLUSTER_PASSWORD && change->text[SB_SET_CLUSTER_PASSWORD_FILE]) ||
            (key == SB_SET_CLUSTER_PASSWORD_FILE && change->text[SB_SET_CLUSTER_PASSWORD]);
        int rc = change->text[key] || !old->text[key] || superseded
                     ? 0
                     : sb_settings_put(change, (enum sb_key)key, old->text[key], error);
        if (rc < 0)
            return rc;
    }
    memset(change->is_unset, false, sizeof(change->is_unset));
    change->origin = old->origin;
    return sb_settings_finish(change, error);
}

bool sb_settings_any(const struct sb_settings *settings)
{
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (settings->text[key] || settings->is_unset[key])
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
    if (setting->form == SB_FORM_CLUSTER)
        return sb_cluster_addresses_are_same(a->text[key], b->text[key]);
    if (setting->form == SB_FORM_BOUNDS)
        return sb_bounds_are_same(setting, a->text[key], b->text[key]);
    return sb_is_list(setting->form) ? sb_values_are_same(a->text[key], b->text[key])
                                     : !strcmp(a->text[key], b->text[key]);
}

int sb_settings_pack(const struct sb_settings *settings, char **packed, struct sb_error *error)
{
    size_t length = 0;
    for (int key = 0; key < SB_KEY_COUNT; key++) {
        size_t name_size = strlen(sb_setting_table[key].name) + 1;
        if (settings->text[key])
            length += name_size + strlen(settings->text[key]) + 1;
        if (settings->is_unset[key])
            length += sizeof(SB_UNSET) + name_size;
    }
    if (length > SB_SETTINGS_SIZE)
        return sb_fail(error, -EINVAL, "the settings take %s, and the limit is %s",
                       sb_size_text(length).text, sb_size_text(SB_SETTINGS_SIZE).text);
    char *end = malloc(length + 1);
    if (!end)
        return sb_fail_errno(error, "settings");
    *packed = end;
    for (int key = 0; key < SB_KEY_COUNT; key++) {
        if (settings->is_unset[key])
            end += sprintf(end, SB_UNSET "=%s", sb_setting_table[key].name) + 1;
        if (settings->text[key])
            end += sprintf(end, "%s=%s", sb_setting_table[key].name, settings->text[key]) + 1;
    }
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
        return sb_fail(error, -EINVAL, "the pool name '%.32s...' is longer than %u bytes",
                       sb_quote(name).text, SB_NAME_SIZE - 1);
    if (strstr(name, "..") || strchr(name, '/'))
        return sb_fail(error, -EINVAL, "the pool name '%s' must not contain '/' or '..'",
                       sb_quote(name).text);
    if (strspn(name, SB_ALPHANUMERIC "_.-") != length || *name == '.' || *name == '-')
        return sb_fail(error, -EINVAL,
                       "the pool name '%s' may have only ASCII letters, digits and '_', and after "
                       "the first also '.' and '-'",
                       sb_quote(name).text);
    return 0;
}
