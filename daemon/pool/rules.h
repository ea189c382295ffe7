/* The one translation of a pool's settings into what the policy and the members act on. */
#ifndef SB_POOL_RULES_H
#define SB_POOL_RULES_H

#include "common/settings.h"
#include "daemon/pool/slot_state.h"

struct rules {
    bool need_lifecycle;
    struct policy_rules policy;
    /* These are published in the segment's header. */
    uint32_t flags; /* SB_RULES_* */
    uint32_t max_uses;
    uint32_t max_waiters;
    uint64_t patience_ns;
};

struct rules rules_of(const struct sb_settings *settings);

#endif
