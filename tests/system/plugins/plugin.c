/* A plugin that has its own copy of the library. */
#include <slotbag.h>

int cycle(struct slotbag *pool);
int use_own_pool(void);
int hold_own_slot(void);

int cycle(struct slotbag *pool)
{
    struct slotbag_lease lease;
    int rc = slotbag_borrow(pool, 0, &lease);
    return rc < 0 ? rc : slotbag_return(pool, &lease);
}

int use_own_pool(void)
{
    struct slotbag *pool = NULL;
    const struct slotbag_lease *local = NULL;
    int rc = slotbag_open("own", NULL, &pool);
    if (rc == 0)
        rc = cycle(pool);
    if (rc == 0)
        rc = slotbag_local(pool, 0, &local);
    slotbag_close(pool);
    return rc;
}

int hold_own_slot(void)
{
    static struct slotbag *pool;
    struct slotbag_lease lease;
    int rc = slotbag_open("own", NULL, &pool);
    return rc < 0 ? rc : slotbag_borrow(pool, 0, &lease);
}
