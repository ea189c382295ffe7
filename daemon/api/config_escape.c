#include "daemon/api/config_escape.h"

#include <errno.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "common/text.h"

#define SUFFIX ".escaped"

size_t config_escaped_name_length(const char *text)
{
    size_t length = strcspn(text, ".=:");
    bool has_suffix = !strncasecmp(text + length, SUFFIX, strlen(SUFFIX)) &&
                      strchr("=:" SB_SPACE, text[length + strlen(SUFFIX)]);
    return has_suffix ? length : 0;
}

int config_unescape(char *value, const char *name, struct sb_error *error)
{
    char *out = value;
    for (const char *at = value; *at; out++) {
        if (*at != '\\') {
            *out = *at++;
        } else if (at[1] && strchr("\\nt", at[1])) {
            *out = (char)(at[1] == 'n' ? '\n' : at[1] == 't' ? '\t' : '\\');
            at += 2;
        } else if (at[1] == 'x' && strspn(at + 2, SB_HEX_DIGITS) >= 2 &&
                   strncmp(at + 2, "00", 2) != 0) {
            *out = (char)strtol((char[]){at[2], at[3], '\0'}, NULL, 16);
            at += 4;
        } else {
            return sb_fail(error, -EINVAL, "%s: a backslash must begin \\n, \\t, \\\\ or \\xNN",
                           name);
        }
    }
    *out = '\0';
    return 0;
}

void config_write_escaped(FILE *out, const char *name, const char *value)
{
    fprintf(out, "%s" SUFFIX " = ", name);
    for (const char *at = value; *at; at++) {
        if (*at == '\n' || *at == '\\')
            fputs(*at == '\n' ? "\\n" : "\\\\", out);
        else if ((unsigned char)*at < ' ' || (unsigned char)*at > '~' ||
                 (at == value && strchr("\"'", *at)))
            fprintf(out, "\\x%02x", (unsigned char)*at);
        else
            fputc(*at, out);
    }
    fputc('\n', out);
}
