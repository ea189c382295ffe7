/* The operations on one slot, which the policy orders and a kind carries out. */
#ifndef SB_KIND_SLOT_OP_H
#define SB_KIND_SLOT_OP_H

/* The slot journal stores these numbers, and 0 for none. */
enum slot_op {
    SLOT_OP_MAKE = 3,
    SLOT_OP_CHECK,
    SLOT_OP_RESET,
    SLOT_OP_DESTROY,
};

enum slot_op_result {
    SLOT_OP_FAILED,
    SLOT_OP_DONE,
    SLOT_OP_STARTED, /* its end is reported later */
};

#endif
