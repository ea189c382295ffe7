#include "daemon/compare.h"

#include <errno.h>

#include "shm/values.h"

int compare_with_existing(const struct pool *pool, const struct sb_settings *asked,
                          struct sb_error *message)
{
    const struct sb_settings *own = &pool->settings;
    int rc = pool_check_alike(pool, asked, message);
    if (rc < 0)
        return rc;
    if (own->text[SB_SET_VALUES] &&
        !sb_values_are_same(own->text[SB_SET_VALUES], asked->text[SB_SET_VALUES]))
        return sb_fail(
            message, -EEXIST,
            "pool '%s' exists with values=%.100s, not %.100s; `slotbag set` changes them",
            pool->name, own->text[SB_SET_VALUES], asked->text[SB_SET_VALUES]);
    for (int key = 0; key < SB_KEY_COUNT; key++) {
        if (!asked->text[key] || sb_settings_agree(own, asked, (enum sb_key)key))
            continue;
        if (sb_vocabulary[key].form >=
            SB_FORM_COMMAND) /* which may hold what members should not see */
            return sb_fail(message, 0,
                           "pool '%s' exists with another %s; `slotbag set` changes that",
                           pool->name, sb_vocabulary[key].name);
        const char *text = own->text[key] ? own->text[key] : sb_vocabulary[key].fallback;
        return sb_fail(message, 0, "pool '%s' exists with %s=%.100s, not %.100s; %s", pool->name,
                       sb_vocabulary[key].name, text ? text : "(none)", asked->text[key],
                       key == SB_SET_QUEUES ? "destroy it to change that"
                                            : "`slotbag set` changes that");
    }
    return 0;
}
