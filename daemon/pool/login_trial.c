#include "daemon/pool/login_trial.h"

#include <errno.h>
#include <string.h>

#include "common/control.h"

#define MOST_WAITING 64                /* each keeps a client's socket open */
#define OPTIONAL_WAIT_NS (100 * SB_MS) /* long enough for a busy pool to get a slot back */

/* Takes as long wherever they differ, so that the time of an answer shows nothing. */
static bool secrets_are_same(const char *a, const char *b)
{
    if (!a || !b || strlen(a) != strlen(b))
        return a == b;
    volatile unsigned char difference = 0;
    for (size_t i = 0; a[i]; i++)
        difference |= (unsigned char)(a[i] ^ b[i]);
    return !difference;
}

bool logins_are_same(const struct sb_settings *a, const struct sb_settings *b)
{
    return secrets_are_same(a->text[SB_SET_PASSWORD], b->text[SB_SET_PASSWORD]) &&
           secrets_are_same(a->text[SB_SET_TLS_KEY_PASSWORD], b->text[SB_SET_TLS_KEY_PASSWORD]);
}

enum which {
    EVERY_TRIAL,
    LIKE_THE_FIRST,
    OPTIONAL_TRIALS
};

/* They leave the line before any is told, since an answer may end the pool. */
static void end_trials(struct login_trials *all, enum which which, int rc, struct sb_error error)
{
    const struct login_trial *first = TAILQ_FIRST(&all->line);
    TAILQ_HEAD(, login_trial) ended = TAILQ_HEAD_INITIALIZER(ended);
    for (struct login_trial *trial = TAILQ_FIRST(&all->line), *next = NULL; trial; trial = next) {
        next = TAILQ_NEXT(trial, link);
        if ((which == LIKE_THE_FIRST && !logins_are_same(trial->settings, first->settings)) ||
            (which == OPTIONAL_TRIALS && !trial->is_optional))
            continue;
        TAILQ_REMOVE(&all->line, trial, link);
        TAILQ_INSERT_TAIL(&ended, trial, link);
        all->count--;
    }
    all->policy->trial = TRIAL_NONE;
    timer_stop(&all->timer);
    if (all->count)
        timer_start(&all->timer, 0);
    for (struct login_trial *trial = TAILQ_FIRST(&ended), *next = NULL; trial; trial = next) {
        next = TAILQ_NEXT(trial, link);
        trial->on_done(trial, rc, &error);
    }
}

static bool has_optional_trials(const struct login_trials *all)
{
    const struct login_trial *trial = TAILQ_FIRST(&all->line);
    while (trial && !trial->is_optional)
        trial = TAILQ_NEXT(trial, link);
    return trial != NULL;
}

static void seek_slot(struct login_trials *all, int64_t now)
{
    if (all->policy->trial == TRIAL_NONE) {
        all->policy->trial = TRIAL_WANTED;
        all->wanted_since_ns = now;
    }
    int64_t next_ns = TAILQ_FIRST(&all->line)->deadline_ns;
    int64_t give_up_ns = all->wanted_since_ns + OPTIONAL_WAIT_NS;
    if (now < give_up_ns && give_up_ns < next_ns)
        next_ns = give_up_ns;
    timer_start(all->run_policy, 0);
    timer_start(&all->timer, next_ns > now ? next_ns - now : FIRST_RETRY_NS);
}

static void advance(struct timer *timer)
{
    struct login_trials *all = CONTAINER_OF(timer, struct login_trials, timer);
    struct policy *policy = all->policy;
    const struct login_trial *first = TAILQ_FIRST(&all->line);
    int64_t now = sb_now_ns();
    if (!first || policy->trial == TRIAL_UNDER_WAY)
        return;
    if (policy->trial == TRIAL_PASSED) {
        end_trials(all, LIKE_THE_FIRST, 0, (struct sb_error){""});
    } else if (policy->trial == TRIAL_FAILED) {
        /* A stream of wrong passwords must not keep a working pool's one slot from its members. */
        all->rest_until_ns = policy->made && !policy->failures ? now + FIRST_RETRY_NS : 0;
        end_trials(all, LIKE_THE_FIRST, -EHOSTDOWN, all->failure);
    } else if (policy->trial != TRIAL_NONE && now >= first->deadline_ns) {
        end_trials(all, LIKE_THE_FIRST, -ETIMEDOUT,
                   (struct sb_error){"no slot came free in which to try the password"});
    } else if (policy->trial == TRIAL_WANTED && now >= all->wanted_since_ns + OPTIONAL_WAIT_NS &&
               has_optional_trials(all)) {
        end_trials(all, OPTIONAL_TRIALS, -ETIMEDOUT, (struct sb_error){"every slot is held"});
    } else if (policy->trial == TRIAL_NONE && now < all->rest_until_ns) {
        timer_start(timer, all->rest_until_ns - now);
    } else {
        seek_slot(all, now);
    }
}

void login_trials_init(struct login_trials *all, struct policy *policy, struct timer *run_policy)
{
    *all = (struct login_trials){.line = TAILQ_HEAD_INITIALIZER(all->line),
                                 .policy = policy,
                                 .run_policy = run_policy,
                                 .timer.on_time = advance};
}

void login_trials_cancel(struct login_trials *all)
{
    end_trials(all, EVERY_TRIAL, SB_TRY_AGAIN, (struct sb_error){"it is being closed"});
}

bool login_trials_add(struct login_trials *all, struct login_trial *trial)
{
    if (all->count == MOST_WAITING)
        return false;
    TAILQ_INSERT_TAIL(&all->line, trial, link);
    all->count++;
    timer_start(&all->timer, 0);
    return true;
}

void login_trials_poll(struct login_trials *all)
{
    if (all->policy->trial == TRIAL_PASSED || all->policy->trial == TRIAL_FAILED)
        timer_start(&all->timer, 0);
}
