/* Why a lease ended. The library, a parked slot's word and the daemon all use this one list. */
#ifndef SB_COMMON_LEASE_END_H
#define SB_COMMON_LEASE_END_H

enum sb_lease_end {
    /* A parked word stores one of these four, so their numbers are part of the layout. */
    SB_END_RETURNED = 0,
    SB_END_DISCARDED = 1,
    SB_END_WORN_OUT = 2,
    SB_END_UNFIT = 3, /* a connection that its borrower found closed, or with unread bytes */

    SB_END_HOLDER_DIED,

    /* Only the daemon can tell these. */
    SB_END_REVOKED,
    SB_END_UNUSED,             /* the slot was parked again without having been borrowed */
    SB_END_FAILED_ON_FIRST_USE /* so making the slot had really failed */
};

#define SB_STORED_ENDS 4u

#endif
