/* How the library declares its exported functions and its thread-local variables. */
#ifndef SB_LIB_LINKAGE_H
#define SB_LIB_LINKAGE_H

#include "client/lib/slotbag.h"

#define SB_EXPORT __attribute__((visibility("default")))
#ifndef SB_THREAD_LOCAL
#define SB_THREAD_LOCAL _Thread_local SLOTBAG_PRIVATE_TLS
#endif

#endif
