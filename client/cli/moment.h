/* Moments as people write them, in the local time zone unless they say another. */
#ifndef SB_CLI_MOMENT_H
#define SB_CLI_MOMENT_H

#include <stdbool.h>
#include <stdint.h>

#define MOMENT_FORMS "12h (ago), 22:00, yesterday 22:00, 2031-05-04, 2031-05-04 22:00 or @SECONDS"

/*
 * Gives nanoseconds since 1970. A bare time of day is the first such after `after_ns` or, if that
 * is 0, the last such before now.
 */
bool moment_parse(const char *text, int64_t after_ns, int64_t *moment_ns);

#endif
