/* The calling thread's texts behind slotbag_errmsg() and slotbag_warning(). */
#ifndef SB_LIB_ERRMSG_H
#define SB_LIB_ERRMSG_H

#include "common/error.h"

/* Used as errno is. */
struct sb_error *sb_thread_error(void);
#define sb_last_error (*sb_thread_error())

/* Empty if there is no warning. */
struct sb_error *sb_thread_warning(void);

#endif
