#include "client/cli/doctor/findings.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/text.h"

static bool failed;

void doctor_find(enum grade grade, const char *topic, const char *format, ...)
{
    static const char *const words[] = {"ok", "warn", "FAIL", ""};
    failed |= grade == GRADE_FAIL;
    char raw[2048];
    char text[2 * sizeof(raw)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(raw, sizeof(raw), format, arguments);
    va_end(arguments);
    printf("%-5s %-10s %s\n", words[grade], topic, sb_printable(text, sizeof(text), raw));
}

bool doctor_found_failure(void)
{
    return failed;
}
