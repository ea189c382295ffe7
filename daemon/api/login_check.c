#include "daemon/api/login_check.h"

#include <string.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/os/log.h"

/* A password may be revoked at any time, but each trial can cost the pool an idle connection. */
#define TRUST_NS (3 * SB_SECOND)

struct check {
    struct login_trial trial;
    struct request *request;
    int (*on_accepted)(struct request *request);
};

static void swap_passwords(struct sb_settings *a, struct sb_settings *b)
{
    static const enum sb_key keys[] = {SB_SET_PASSWORD, SB_SET_TLS_KEY_PASSWORD};
    for (size_t i = 0; i < SB_LENGTH(keys); i++) {
        char *text = a->text[keys[i]];
        uint64_t number = a->number[keys[i]];
        a->text[keys[i]] = b->text[keys[i]];
        a->number[keys[i]] = b->number[keys[i]];
        b->text[keys[i]] = text;
        b->number[keys[i]] = number;
    }
}

/*
 * Whoever may only use the pool is let in, but changes nothing. Nor is a login kept if the pool's
 * other settings do not go with it, as when its handshake needs a password and this has none.
 */
static void keep_login(struct request *request, struct pool *pool)
{
    struct sb_settings *accepted = &request->spec.settings;
    struct sb_error error;
    bool is_same = logins_are_same(&pool->settings, accepted);
    if (is_same ? pool->record.login_works : peer_check_manager(&request->peer, &error) < 0)
        return;
    struct record record = pool->record;
    record.login_works = true;
    swap_passwords(&pool->settings, accepted);
    if (sb_settings_combine(&pool->settings, &error) < 0 || pool_save(pool, &record, &error) < 0) {
        swap_passwords(&pool->settings, accepted);
        log_seldom("pool %s: cannot keep a password that works: %s", pool->name, error.text);
    } else if (!is_same) {
        policy_note_login(&pool->capacity.lifecycle->policy, sb_now_ns());
        log_line("pool %s: it logs in with the password of pid %d from now on", pool->name,
                 request->peer.pid);
    }
}

/* PostgreSQL applies these limits only after it has accepted the password. */
static bool met_only_a_limit(const struct sb_error *failure)
{
    return strstr(failure->text, "FATAL:  too many connections for ") ||
           strstr(failure->text, "FATAL:  remaining connection slots are reserved");
}

static void on_trial_done(struct login_trial *trial, int rc, const struct sb_error *error)
{
    SB_AUTO_FREE struct check *check = CONTAINER_OF(trial, struct check, trial);
    struct request *request = check->request;
    bool was_skipped = rc == -ETIMEDOUT && trial->is_optional;
    struct pool *pool = rc == SB_TRY_AGAIN ? NULL : pool_find(request->head.name);
    struct lifecycle *lifecycle = pool && pool_is_open(pool) ? pool->capacity.lifecycle : NULL;
    if (rc == -EHOSTDOWN && lifecycle && policy_working_count(&lifecycle->policy) &&
        met_only_a_limit(error))
        rc = 0;
    if (lifecycle && logins_are_same(&pool->settings, trial->settings)) {
        if (rc == 0)
            policy_note_login(&lifecycle->policy, sb_now_ns());
        lifecycle->policy.login_was_refused |= rc == -EHOSTDOWN;
    }
    if (rc < 0 && !was_skipped) {
        const struct claims *claims = lifecycle && rc == -ETIMEDOUT ? pool->capacity.claims : NULL;
        const char *shortage = claims ? claims->shortage.text : "";
        REFUSE(request, rc, "pool '%s': %s%s%s", request->head.name, error->text,
               *shortage ? "; " : "", shortage);
    } else if (!pool || pool->state != POOL_OPEN) {
        rc = REFUSE(request, SB_TRY_AGAIN, "pool '%s' is being changed", request->head.name);
    } else {
        if (!was_skipped)
            keep_login(request, pool);
        rc = check->on_accepted(request);
    }
    request_finish(request, rc);
}

int login_check(struct request *request, struct pool *pool,
                int (*on_accepted)(struct request *request))
{
    const struct sb_settings *asked = &request->spec.settings;
    struct lifecycle *lifecycle = pool->capacity.lifecycle;
    if (!sb_kind_traits(pool->settings.kind)->has_connections)
        return 0;
    if (asked->text[SB_SET_PASSWORD] && pool->settings.text[SB_SET_PASSWORD_FILE])
        return REFUSE(request, -EEXIST,
                      "pool '%s' exists with password_file, not password; ask for it as it is",
                      pool->name);
    const struct policy *policy = &lifecycle->policy;
    bool is_same = logins_are_same(&pool->settings, asked);
    bool has_worked = is_same && pool->record.login_works && !policy->login_was_refused &&
                      !policy_is_failing(policy);
    bool is_recent =
        policy->login_accepted_ns && !has_lasted(policy->login_accepted_ns, TRUST_NS, sb_now_ns());
    if ((is_same && !asked->number[SB_SET_CHECK_LOGIN]) || (has_worked && is_recent))
        return 0;
    struct check *check = malloc(sizeof(*check));
    int64_t timeout_ns = (int64_t)pool->settings.number[SB_SET_CONNECT_TIMEOUT];
    if (check)
        *check = (struct check){.trial = {.settings = asked,
                                          .on_done = on_trial_done,
                                          .deadline_ns = sb_now_ns() + timeout_ns,
                                          .is_optional = has_worked},
                                .request = request,
                                .on_accepted = on_accepted};
    if (check && login_trials_add(&lifecycle->trials, &check->trial))
        return ANSWERED;
    free(check);
    return REFUSE(request, SB_TRY_AGAIN, "pool '%s': too many clients are logging in", pool->name);
}
