/* Trimming text, making it safe to show, and writing sizes and times. */
#ifndef SB_COMMON_TEXT_H
#define SB_COMMON_TEXT_H

#include <stddef.h>
#include <stdint.h>

#define SB_SPACE " \t\r\n"
#define SB_DIGITS "0123456789"
#define SB_HEX_DIGITS SB_DIGITS "abcdefABCDEF"
#define SB_ALPHANUMERIC "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ" SB_DIGITS

/* Drops SB_SPACE from both ends of `length` bytes: gives the new start, and updates the length. */
const char *sb_trim(const char *text, size_t *length);

/* The room that sb_printable() may need for this many bytes, their NUL included. */
#define SB_PRINTABLE_SIZE(size) ((size)*4)

/*
 * Copies text, writing as \xNN each byte that could act on a terminal or break a line: controls,
 * direction overrides, and whatever is not UTF-8. Ends with "..." if it does not fit.
 */
char *sb_printable(char *out, size_t size, const char *text);

/* As sb_printable(), but only what is not UTF-8 is escaped: for JSON, which has its own escapes. */
char *sb_valid_utf8(char *out, size_t size, const char *text);

struct sb_quote {
    char text[68];
};

/* The start of some mistaken input, for an error. It stops where a password could begin. */
struct sb_quote sb_quote(const char *text);

/* The end of an error, such as "; did you mean 'status'?". Start it empty. */
struct sb_guess {
    char text[96];
};

/* Keeps the first known word from which `length` typed bytes differ by a letter, or by a swap. */
void sb_guess(struct sb_guess *guess, const char *typed, size_t length, const char *known);

/* Zeroes the text, and frees it. */
void sb_free_secret(char *text);

/* Short enough to return by value, so that it can stand in an argument list. */
struct sb_short_text {
    char text[24];
};

struct sb_short_text sb_size_text(uint64_t bytes);
struct sb_short_text sb_time_text(int64_t ns);

#define SB_FNV_PRIME 16777619u

/* Adds text to an FNV-1a hash. Stored files keep the results, so this must not change. */
static inline uint32_t sb_hash(uint32_t sum, const char *text)
{
    for (; *text; text++)
        sum = (sum ^ (unsigned char)*text) * SB_FNV_PRIME;
    return sum;
}

static inline const char *sb_plural(uint64_t count)
{
    return count == 1 ? "" : "s";
}

#endif
