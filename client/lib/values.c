/* Borrowing particular values. */
#include "client/lib/acquire.h"
#include "client/lib/planned.h"

int sb_borrow_values(struct slotbag *pool, const char *const values[], size_t n, int timeout_ms,
                     struct slotbag_lease leases[], const struct sb_interrupt *interrupt)
{
    if (!pool || !values || !leases)
        return sb_fail(&sb_last_error, -EINVAL, "slotbag_borrow_values: an argument is NULL");
    struct sb_pick pick;
    int rc = sb_check_borrow(pool, n, timeout_ms);
    if (rc < 0 || (rc = sb_pick_from(pool, values, &pick)) < 0)
        return rc;
    struct sb_scanner scanner = sb_scanner_for(pool, (uint32_t)n, SB_NONE);
    scanner.pick = &pick;
    return sb_acquire_as(pool, scanner, timeout_ms, leases, interrupt);
}

SB_EXPORT int slotbag_borrow_values(struct slotbag *pool, const char *const values[], size_t n,
                                    int timeout_ms, struct slotbag_lease leases[])
{
    return sb_borrow_values(pool, values, n, timeout_ms, leases, NULL);
}
