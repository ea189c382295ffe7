/* The variables by which a job tells the jobs inside it about a pool. Each pool has its own. */
#ifndef SB_RUN_VARIABLE_H
#define SB_RUN_VARIABLE_H

#include <inttypes.h>
#include <stdio.h>

struct variable_name {
    char text[48];
};

/* `pool` is any number that identifies the pool. */
static inline struct variable_name pool_variable(const char *what, uint64_t pool)
{
    struct variable_name name;
    snprintf(name.text, sizeof(name.text), "SLOTBAG_%s_%" PRIX64, what, pool);
    return name;
}

#endif
