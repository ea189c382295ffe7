/* The text behind slotbag_warning(). */
#ifndef SB_LIB_ERRMSG_H
#define SB_LIB_ERRMSG_H

#include "common/error.h"

/* The calling thread's. Empty if there is no warning. */
struct sb_error *sb_thread_warning(void);

#endif
