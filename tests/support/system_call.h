/* For a suite that puts a syscall() of its own in front of libc's. */
#ifndef TEST_SYSTEM_CALL_H
#define TEST_SYSTEM_CALL_H

#include <dlfcn.h>
#include <stdarg.h>
#include <unistd.h>

struct system_call {
    long number;
    long given[6];
};

/* It reads more arguments than may have been passed, as libc's does. */
__attribute__((no_sanitize_address)) static inline struct system_call
system_call_of(long number, va_list arguments)
{
    struct system_call call = {.number = number};
    for (int i = 0; i < 6; i++)
        call.given[i] = va_arg(arguments, long);
    return call;
}

static inline long make_system_call(struct system_call call)
{
    static typeof(syscall) *libcs;
    if (!libcs)
        libcs = dlsym(RTLD_NEXT, "syscall");
    const long *given = call.given;
    return libcs(call.number, given[0], given[1], given[2], given[3], given[4], given[5]);
}

#endif
