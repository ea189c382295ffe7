/* Included before each file of the suites on musl: what they use of glibc, and the library does
 * not. */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/syscall.h>

#include "common/retry.h"

#define __rlimit_resource_t int
#define strerrorname_np strerror
#define W_EXITCODE(status, signal) ((status) << 8 | (signal))
#define tgkill(...) ((int)syscall(SYS_tgkill, __VA_ARGS__))
#define close_range(...) ((int)syscall(SYS_close_range, __VA_ARGS__))
#define closefrom(first) (void)close_range(first, ~0u, 0)

__attribute__((weak)) void *__libc_malloc(size_t size)
{
    return ((void *(*)(size_t))dlsym(RTLD_NEXT, "malloc"))(size);
}

__attribute__((weak)) void *__libc_calloc(size_t count, size_t size)
{
    return ((void *(*)(size_t, size_t))dlsym(RTLD_NEXT, "calloc"))(count, size);
}

enum __ptrace_request {
    ANY_PTRACE_REQUEST = INT_MAX
};
