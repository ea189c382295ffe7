#include "daemon/pool/rules.h"

#include "shm/layout.h"

struct rules rules_of(const struct sb_settings *settings)
{
    char *const *text = settings->text;
    const uint64_t *number = settings->number;
    const struct sb_kind_traits *kind = sb_kind_traits(settings->kind);
    struct policy_rules policy = {
        .min_idle = (uint32_t)number[SB_SET_MIN_IDLE],
        .max_idle = text[SB_SET_MAX_IDLE] ? (uint32_t)number[SB_SET_MAX_IDLE] : UINT32_MAX,
        .idle_timeout_ns = (int64_t)number[SB_SET_IDLE_TIMEOUT],
        .max_idle_time_ns = (int64_t)number[SB_SET_MAX_IDLE_TIME],
        .max_lifetime_ns = (int64_t)number[SB_SET_MAX_LIFETIME],
        .keepalive_ns = (int64_t)number[SB_SET_KEEPALIVE],
        .validate_after_ns = (int64_t)number[SB_SET_VALIDATE_AFTER],
        .leak_after_ns = (int64_t)number[SB_SET_LEAK_AFTER],
        .abandon_after_ns = (int64_t)number[SB_SET_ABANDON_AFTER],
        .is_fixed = kind->is_fixed,
        .can_check = sb_settings_can_check(settings),
        .can_reset = text[SB_SET_RESET],
        .can_revoke = kind->has_connections || text[SB_SET_DESTROY],
        .check_on_return = number[SB_SET_VALIDATE_ON_RETURN],
        .survives_death = !kind->is_made && !number[SB_SET_WIPE],
        .fail_fast = number[SB_SET_FAIL_FAST],
    };
    bool replaces = kind->is_made || text[SB_SET_VALIDATE] || policy.can_reset;
    return (struct rules){
        .need_lifecycle = sb_settings_have_lifecycle(settings),
        .policy = policy,
        .flags = (number[SB_SET_ORDER] ? SB_RULES_FIFO : 0) |
                 (number[SB_SET_WIPE] ? SB_RULES_WIPE : 0) |
                 (number[SB_SET_MAX_USES] ? SB_RULES_COUNT_USES : 0) |
                 (policy.can_reset || policy.check_on_return ? SB_RULES_TO_DAEMON : 0) |
                 (kind->has_connections ? SB_RULES_CONNECTIONS : 0) |
                 (sb_settings_revoke_tokens(settings) ? SB_RULES_REVOCABLE : 0) |
                 (replaces ? SB_RULES_REPLACE : 0) | (policy.fail_fast ? SB_RULES_FAIL_FAST : 0),
        .max_uses = (uint32_t)number[SB_SET_MAX_USES],
        .max_waiters = (uint32_t)number[SB_SET_MAX_WAITERS],
        .patience_ns = number[SB_SET_FAIR] ? 0 : number[SB_SET_PATIENCE],
    };
}
