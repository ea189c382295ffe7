/*
 * libmicrohttpd, which is loaded only for --metrics. It brings GnuTLS and eight more libraries,
 * which would slow every start of a daemon, and which every host would need.
 */
#ifndef SB_API_HTTP_LIBRARY_H
#define SB_API_HTTP_LIBRARY_H

#include <microhttpd.h>

#include "common/error.h"

#define MHD_FUNCTIONS(EACH)                                                                        \
    EACH(add_response_header)                                                                      \
    EACH(create_response_from_buffer)                                                              \
    EACH(destroy_response)                                                                         \
    EACH(get_connection_info)                                                                      \
    EACH(get_daemon_info)                                                                          \
    EACH(get_timeout)                                                                              \
    EACH(queue_response)                                                                           \
    EACH(resume_connection)                                                                        \
    EACH(run)                                                                                      \
    EACH(start_daemon)                                                                             \
    EACH(stop_daemon)                                                                              \
    EACH(suspend_connection)

#define MHD_POINTER(name) typeof(MHD_##name) *(name);

/* mhd.run() is MHD_run(), and so on, once mhd_load() has succeeded. */
extern struct mhd {
    MHD_FUNCTIONS(MHD_POINTER)
} mhd;

int mhd_load(struct sb_error *error);

#endif
