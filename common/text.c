#include "common/text.h"

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/clock.h"

#define SHORTEST_GUESSED 3 /* anything is one edit from a shorter word */

const char *sb_trim(const char *text, size_t *length)
{
    for (; *length && strchr(SB_SPACE, *text); (*length)--)
        text++;
    while (*length && strchr(SB_SPACE, text[*length - 1]))
        (*length)--;
    return text;
}

/* libc decodes by the caller's locale, which a library may not set. Gives 0 for a bad sequence. */
static size_t decode(const unsigned char *text, uint32_t *code)
{
    static const uint32_t least[] = {0, 0, 0x80, 0x800, 0x10000};
    *code = text[0];
    if (*code < 0x80)
        return 1;
    size_t length = (size_t)__builtin_clz(~(*code << 24));
    if (length < 2 || length > 4)
        return 0;
    *code &= 0x7fu >> length;
    for (size_t i = 1; i < length; i++) {
        if ((text[i] & 0xc0) != 0x80)
            return 0;
        *code = *code << 6 | (text[i] & 0x3fu);
    }
    bool surrogate = *code >= 0xd800 && *code <= 0xdfff;
    return *code < least[length] || *code > 0x10ffff || surrogate ? 0 : length;
}

static bool acts_on_terminal(uint32_t code)
{
    return code < 0x20 || (code >= 0x7f && code <= 0x9f) || (code >= 0x2028 && code <= 0x202e) ||
           (code >= 0x2066 && code <= 0x2069);
}

static char *escape(char *out, size_t size, const char *text, bool controls_too)
{
    size_t used = 0;
    size_t cut = 0; /* the last boundary that leaves room for "..." */
    while (*text) {
        uint32_t code = 0;
        size_t length = decode((const unsigned char *)text, &code);
        bool plain = length && !(controls_too && acts_on_terminal(code));
        size_t written = plain ? length : 4;
        if (used + written >= size) {
            snprintf(out + cut, size - cut, "...");
            return out;
        }
        if (plain)
            memcpy(out + used, text, length);
        else
            snprintf(out + used, size - used, "\\x%02x", (unsigned char)*text);
        used += written;
        text += plain ? length : 1;
        if (used + 3 < size)
            cut = used;
    }
    out[used] = '\0';
    return out;
}

char *sb_printable(char *out, size_t size, const char *text)
{
    return escape(out, size, text, true);
}

char *sb_valid_utf8(char *out, size_t size, const char *text)
{
    return escape(out, size, text, false);
}

struct sb_quote sb_quote(const char *text)
{
    struct sb_quote quote;
    size_t length = strnlen(text, sizeof(quote.text) - sizeof("..."));
    const char *word = strcasestr(text, "password");
    if (word && (size_t)(word - text) < length)
        length = (size_t)(word - text) + strspn(word, SB_ALPHANUMERIC "_-");
    size_t colon = strcspn(text, ":");
    if (colon < length && strchr(text + colon, '@'))
        length = colon + 1 + strspn(text + colon + 1, "/");
    length = strnlen(text, length < 64 ? length : 64);
    snprintf(quote.text, sizeof(quote.text), "%.*s%s", (int)length, text,
             text[length] ? "..." : "");
    return quote;
}

void sb_free_secret(char *text)
{
    if (text)
        explicit_bzero(text, strlen(text));
    free(text);
}

struct sb_short_text sb_size_text(uint64_t bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
    unsigned unit = bytes ? (unsigned)(63 - __builtin_clzll(bytes)) / 10 : 0;
    uint64_t one = UINT64_C(1) << (unit * 10);
    struct sb_short_text words;
    snprintf(words.text, sizeof(words.text), "%.*f %s", bytes % one ? 1 : 0,
             (double)bytes / (double)one, units[unit]);
    return words;
}

struct sb_short_text sb_time_text(int64_t ns)
{
    struct sb_short_text words;
    int seconds = (int)(ns / SB_SECOND);
    if (ns < SB_MS)
        snprintf(words.text, sizeof(words.text), "%dus", (int)(ns / SB_US));
    else if (ns < SB_SECOND)
        snprintf(words.text, sizeof(words.text), "%.*fms", ns < 10 * SB_MS, (double)ns / SB_MS);
    else if (seconds < 60)
        snprintf(words.text, sizeof(words.text), "%.1fs", (double)ns / SB_SECOND);
    else if (seconds < 3600)
        snprintf(words.text, sizeof(words.text), "%dm%02ds", seconds / 60, seconds % 60);
    else
        snprintf(words.text, sizeof(words.text), "%dh%02dm", seconds / 3600, seconds / 60 % 60);
    return words;
}

static bool is_one_edit_from(const char *typed, size_t length, const char *known)
{
    size_t known_length = strlen(known);
    for (; length && known_length && *typed == *known; length--, known_length--)
        typed++, known++;
    while (length && known_length && typed[length - 1] == known[known_length - 1])
        length--, known_length--;
    if (length == 2 && known_length == 2)
        return typed[0] == known[1] && typed[1] == known[0];
    return length <= 1 && known_length <= 1 && length + known_length > 0;
}

void sb_guess(struct sb_guess *guess, const char *typed, size_t length, const char *known)
{
    if (!*guess->text && length >= SHORTEST_GUESSED && is_one_edit_from(typed, length, known))
        snprintf(guess->text, sizeof(guess->text), "; did you mean '%s'?", known);
}
