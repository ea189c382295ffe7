#include "common/error.h"

#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "common/strerror.h"
#include "common/text.h"

/* Formats apart from error->text, which may be among the arguments. */
__attribute__((format(printf, 3, 0))) static void describe(struct sb_error *error, int cause,
                                                           const char *format, va_list arguments)
{
    char raw[sizeof(error->text)];
    vsnprintf(raw, sizeof(raw), format, arguments);
    size_t length = strlen(raw);
    if (cause)
        snprintf(raw + length, sizeof(raw) - length, ": %s", strerrordesc_np(cause));
    sb_printable(error->text, sizeof(error->text), raw);
}

int(sb_fail)(struct sb_error *error, int code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    describe(error, 0, format, arguments);
    va_end(arguments);
    return code;
}

int(sb_fail_errno)(struct sb_error *error, const char *format, ...)
{
    int cause = errno ? errno : EIO;
    va_list arguments;
    va_start(arguments, format);
    describe(error, cause, format, arguments);
    va_end(arguments);
    return -cause;
}
