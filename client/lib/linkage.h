/* How the library declares its exported functions and its thread-local variables. */
#ifndef SB_LIB_LINKAGE_H
#define SB_LIB_LINKAGE_H

#define SB_EXPORT __attribute__((visibility("default")))
#ifndef SB_THREAD_LOCAL
#define SB_THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))
#endif

#endif
