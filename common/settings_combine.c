/* What follows from a pool's settings taken together, and which of them do not go together. */
#include <errno.h>
#include <inttypes.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/clock.h"
#include "common/endpoint.h"
#include "common/queue_bounds.h"
#include "common/settings.h"
#include "common/text.h"
#include "common/values.h"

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
        return sb_fail(error, -EINVAL,
                       "slots: say how many the pool has, such as slots=8, or list its values");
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
    return settings->text[SB_SET_DESTROY] &&
           (settings->number[SB_SET_ABANDON_AFTER] || settings->number[SB_SET_HOST_TIMEOUT]);
}

struct requirement {
    enum sb_key key; /* it applies if this is set */
    bool is_met;
    const char *needs;
};

static int check_requirements(const struct sb_settings *settings, const struct requirement rules[],
                              size_t count, struct sb_error *error)
{
    for (size_t i = 0; i < count; i++)
        if (settings->text[rules[i].key] && !rules[i].is_met)
            return sb_fail(error, -EINVAL, "%s: needs %s", sb_setting_table[rules[i].key].name,
                           rules[i].needs);
    return 0;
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
    const struct requirement rules[] = {
        {SB_SET_DESTROY, text[SB_SET_CREATE], "create"},
        {SB_SET_REDELIVER, text[SB_SET_QUEUES], "queues"},
        {SB_SET_DEAD_LETTERS, text[SB_SET_QUEUES], "queues"},
        {SB_SET_MAX_DEPTH, text[SB_SET_QUEUES], "queues"},
        {SB_SET_KEEP_LATEST, text[SB_SET_QUEUES], "queues"},
        {SB_SET_VALIDATE_ON_RETURN,
         sb_settings_can_check(settings) || !number[SB_SET_VALIDATE_ON_RETURN],
         "validate, protocol or ping_send"},
        {SB_SET_PING_SEND, text[SB_SET_PING_EXPECT], "ping_expect"},
        {SB_SET_PING_EXPECT, text[SB_SET_PING_SEND], "ping_send"},
        {SB_SET_HANDSHAKE_SEND, text[SB_SET_HANDSHAKE_EXPECT], "handshake_expect"},
        {SB_SET_MIN_IDLE, number[SB_SET_MIN_IDLE] <= number[SB_SET_SLOTS],
         "at least as many slots"},
        {SB_SET_MAX_IDLE, number[SB_SET_MIN_IDLE] <= number[SB_SET_MAX_IDLE],
         "to be at least min_idle"},
    };
    return check_requirements(settings, rules, SB_LENGTH(rules), error);
}

uint32_t sb_queue_bound(const struct sb_settings *settings, enum sb_key key, const char *queue)
{
    return sb_bounds_find(&sb_setting_table[key], settings->text[key], queue);
}

static int check_bounds(const struct sb_settings *settings, enum sb_key key, enum sb_key other,
                        struct sb_error *error)
{
    const struct sb_setting *setting = &sb_setting_table[key];
    struct sb_values list = {.rest = settings->text[key]};
    while (sb_bounds_next(setting, &list) > 0) {
        if (!sb_values_have(settings->text[SB_SET_QUEUES], list.value))
            return sb_fail(error, -EINVAL, "%s: '%.64s' is not one of the pool's queues (%.160s)",
                           setting->name, list.value, settings->text[SB_SET_QUEUES]);
        if (sb_queue_bound(settings, other, list.value))
            return sb_fail(error, -EINVAL, "%s: '%.64s' is in %s too; a queue has one or the other",
                           setting->name, list.value, sb_setting_table[other].name);
    }
    return 0;
}

static int check_login(const struct sb_settings *settings, const struct sb_endpoint *server,
                       struct sb_error *error)
{
    char *const *text = settings->text;
    uint64_t protocol = settings->number[SB_SET_PROTOCOL];
    bool is_postgres = server->protocol == SB_POSTGRES;
    bool has_password = text[SB_SET_PASSWORD] || text[SB_SET_PASSWORD_FILE];
    bool in_handshake =
        text[SB_SET_HANDSHAKE_SEND] && strstr(text[SB_SET_HANDSHAKE_SEND], SB_PASSWORD_PLACEHOLDER);
    const char *a_use = "protocol, or " SB_PASSWORD_PLACEHOLDER " in handshake_send";
    const char *tls = "an address with tls://, rediss:// or postgresql://";
    const char *own_tls = "an address with tls:// or rediss://; PostgreSQL has sslmode";
    const char *not_postgres = "a server other than PostgreSQL, where libpq logs in";
    const struct requirement rules[] = {
        {SB_SET_PROTOCOL, server->protocol ? protocol == server->protocol : protocol != SB_POSTGRES,
         "to agree with the address in connect"},
        {SB_SET_HANDSHAKE_EXPECT, !is_postgres, not_postgres},
        {SB_SET_PING_SEND, !is_postgres, not_postgres},
        {SB_SET_USERNAME, !is_postgres, "to be in connect for PostgreSQL, as postgresql://USER@"},
        {SB_SET_HANDSHAKE_SEND, !in_handshake || has_password, "password_file or password"},
        {SB_SET_PASSWORD, !text[SB_SET_PASSWORD_FILE], "password_file to be left out"},
        {SB_SET_PASSWORD, is_postgres || settings->number[SB_SET_PASSWORD] <= SB_MAX_PASSWORD,
         "to be at most 510 bytes long"},
        {SB_SET_PASSWORD, in_handshake || protocol, a_use},
        {SB_SET_PASSWORD_FILE, in_handshake || protocol, a_use},
        {SB_SET_PASSWORD, protocol != SB_MEMCACHED || text[SB_SET_USERNAME], "username"},
        {SB_SET_PASSWORD_FILE, protocol != SB_MEMCACHED || text[SB_SET_USERNAME], "username"},
        {SB_SET_USERNAME, protocol == SB_REDIS || (protocol && has_password),
         "protocol and password_file or password"},
        {SB_SET_TLS_CA_FILE, server->is_tls || is_postgres, tls},
        {SB_SET_TLS_CERT_FILE, server->is_tls || is_postgres, tls},
        {SB_SET_TLS_KEY_FILE, text[SB_SET_TLS_CERT_FILE] || is_postgres, "tls_cert_file"},
        {SB_SET_TLS_KEY_PASSWORD, text[SB_SET_TLS_CERT_FILE] || is_postgres, "tls_cert_file"},
        {SB_SET_TLS_VERIFY, server->is_tls, own_tls},
        {SB_SET_TLS_CHECK_HOST, server->is_tls, own_tls},
    };
    return check_requirements(settings, rules, SB_LENGTH(rules), error);
}

static int check_cluster(const struct sb_settings *settings, struct sb_error *error)
{
    char *const *text = settings->text;
    for (enum sb_key key = 0; key < SB_KEY_COUNT && !text[SB_SET_CLUSTER]; key++)
        if (text[key] && (sb_is_cluster_setting(key) || key == SB_SET_HOST_TIMEOUT))
            return sb_fail(error, -EINVAL, "%s: needs cluster", sb_setting_table[key].name);
    if (text[SB_SET_CLUSTER] && settings->number[SB_SET_SLOTS] > SB_MAX_CLUSTER_SLOTS)
        return sb_fail(error, -EINVAL, "slots: a pool in a cluster has at most %u",
                       SB_MAX_CLUSTER_SLOTS);
    const struct requirement rules[] = {
        {SB_SET_CLUSTER_USERNAME,
         text[SB_SET_CLUSTER_PASSWORD] || text[SB_SET_CLUSTER_PASSWORD_FILE],
         "cluster_password_file or cluster_password"},
        {SB_SET_CLUSTER_PASSWORD, text[SB_SET_CLUSTER_USERNAME], "cluster_username"},
        {SB_SET_CLUSTER_PASSWORD_FILE, text[SB_SET_CLUSTER_USERNAME], "cluster_username"},
        {SB_SET_CLUSTER_PASSWORD, !text[SB_SET_CLUSTER_PASSWORD_FILE],
         "cluster_password_file to be left out"},
        {SB_SET_CLUSTER_KEY_FILE, text[SB_SET_CLUSTER_CERT_FILE], "cluster_cert_file"},
    };
    return check_requirements(settings, rules, SB_LENGTH(rules), error);
}

bool sb_settings_have_lifecycle(const struct sb_settings *settings)
{
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (settings->text[key] && sb_setting_table[key].is_lifecycle)
            return true;
    return sb_kind_traits(settings->kind)->is_made;
}

int sb_settings_combine(struct sb_settings *settings, struct sb_error *error)
{
    struct sb_endpoint server = {0};
    int rc = find_kind(settings, error);
    if (rc == 0)
        rc = count_slots(settings, error);
    if (rc == 0 && settings->text[SB_SET_CONNECT])
        rc = sb_parse_endpoint(settings->text[SB_SET_CONNECT], &server, error);
    if (!settings->text[SB_SET_PROTOCOL])
        settings->number[SB_SET_PROTOCOL] = server.protocol;
    /* Each change of process costs a reset of the session, so turns should last many queries. */
    if (!settings->text[SB_SET_PATIENCE] && server.protocol == SB_POSTGRES)
        settings->number[SB_SET_PATIENCE] = 10 * SB_MS;
    if (rc == 0)
        rc = check_companions(settings, error);
    if (rc == 0)
        rc = check_cluster(settings, error);
    if (rc == 0)
        rc = check_bounds(settings, SB_SET_MAX_DEPTH, SB_SET_KEEP_LATEST, error);
    if (rc == 0)
        rc = check_bounds(settings, SB_SET_KEEP_LATEST, SB_SET_MAX_DEPTH, error);
    return rc < 0 ? rc : check_login(settings, &server, error);
}

int sb_settings_check_new(const struct sb_settings *settings, struct sb_error *error)
{
    struct sb_values queues = {.rest = settings->text[SB_SET_QUEUES]};
    while (sb_values_next(&queues, error) == 1) {
        const char *suffix = strrchr(queues.value, '.');
        if (suffix && !strcmp(suffix, SB_DEAD_SUFFIX))
            return sb_fail(error, -EINVAL,
                           "queues: '%.64s' ends in " SB_DEAD_SUFFIX
                           ", which names another queue's dead letters",
                           queues.value);
    }
    return 0;
}
