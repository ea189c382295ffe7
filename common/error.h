/* A failure is a negative errno and a message. */
#ifndef SB_COMMON_ERROR_H
#define SB_COMMON_ERROR_H

struct sb_error {
    char text[400];
};

/* Both give their negative errno back, so that `return sb_fail(...)` is the whole error path. */
int sb_fail(struct sb_error *error, int code, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* The code is errno, whose description follows the text. */
int sb_fail_errno(struct sb_error *error, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* The analyser cannot see into another file, and would take a failure for a success. */
#ifdef __clang_analyzer__
#define sb_fail(error, code, ...) ((sb_fail)(error, 0, __VA_ARGS__), (code))
#define sb_fail_errno(error, ...) ((sb_fail_errno)(error, __VA_ARGS__), -1)
#endif

#endif
