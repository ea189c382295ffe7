/* How `slotbag doctor` prints what it finds. */
#include <stdarg.h>
#include <stdio.h>

#include "client/cli/doctor/doctor.h"
#include "common/text.h"

static bool failed;

__attribute__((format(printf, 3, 0))) static void print(const char *grade, const char *topic,
                                                        const char *format, va_list arguments)
{
    char raw[2048];
    char text[2 * sizeof(raw)];
    vsnprintf(raw, sizeof(raw), format, arguments);
    printf("%-5s %-10s %s\n", grade, topic, sb_printable(text, sizeof(text), raw));
}

void doctor_find(enum grade grade, const char *topic, const char *format, ...)
{
    static const char *const words[] = {"ok", "warn", "FAIL"};
    failed |= grade == GRADE_FAIL;
    va_list arguments;
    va_start(arguments, format);
    print(words[grade], topic, format, arguments);
    va_end(arguments);
}

void doctor_add(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    print("", "", format, arguments);
    va_end(arguments);
}

bool doctor_found_failure(void)
{
    return failed;
}
