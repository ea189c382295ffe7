#include "daemon/api/show.h"

#include <string.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "daemon/api/config_escape.h"
#include "daemon/api/config_file.h"
#include "daemon/api/status.h"

static bool is_printable(const char *text)
{
    size_t size = SB_PRINTABLE_SIZE(strlen(text) + 1);
    SB_AUTO_FREE char *shown = malloc(size);
    return shown && !strcmp(sb_printable(shown, size, text), text);
}

static bool write_if_it_reads_back(FILE *out, enum sb_key key, const char *text, const char *quote)
{
    char *line = NULL;
    if (asprintf(&line, "%s = %s%s%s", sb_setting_table[key].name, quote, text, quote) < 0)
        return false;
    bool reads_back = config_line_gives(line, key, text);
    if (reads_back)
        fprintf(out, "%s\n", line);
    free(line);
    return reads_back;
}

/* In the plainest form that the file's reader gives back unchanged. */
static void write_setting(FILE *out, enum sb_key key, const char *text)
{
    static const char *const quotes[] = {"", "\"", "'"};
    for (size_t i = 0; i < SB_LENGTH(quotes) && is_printable(text); i++)
        if (write_if_it_reads_back(out, key, text, quotes[i]))
            return;
    config_write_escaped(out, sb_setting_table[key].name, text);
}

static void write_section(FILE *out, const struct pool *pool, bool with_commands)
{
    fprintf(out, "[%s]\n", pool->name);
    for (enum sb_key key = 0; key < SB_KEY_COUNT; key++) {
        const struct sb_setting *setting = &sb_setting_table[key];
        const char *text = pool->settings.text[key];
        if (!text)
            continue;
        if (setting->form == SB_FORM_PASSWORD || (setting->is_secret && !with_commands))
            fprintf(out, "# %s is set, and is not shown\n", setting->name);
        else if ((key == SB_SET_CHECK_LOGIN || key == SB_SET_TEMPORARY) &&
                 pool->settings.number[key])
            fprintf(out, "# %s = %s, which only a client can ask for\n", setting->name, text);
        else
            write_setting(out, key, text);
    }
}

static bool write_sections(FILE *out, const struct viewer *viewer)
{
    const char *gap = "";
    const struct pool *pool = NULL;
    TAILQ_FOREACH (pool, &pools, link) {
        if (!status_is_visible(viewer, pool) || pool->state == POOL_UNREADABLE)
            continue;
        fputs(gap, out);
        write_section(out, pool, peer_owns_daemon(viewer->peer));
        gap = "\n";
    }
    return true;
}

int serve_show(struct request *request)
{
    int rc = 0;
    struct pool *only = *request->head.name ? request_find_pool(request, MAY_SEE, &rc) : NULL;
    if (rc < 0)
        return rc;
    if (only && only->state == POOL_UNREADABLE)
        return REFUSE(request, -EUCLEAN, "pool '%s': %s", only->name, only->trouble.text);
    SB_AUTO_CLOSE int file =
        status_file(write_sections, &(struct viewer){.peer = &request->peer, .only = only},
                    &request->reply.message);
    return file < 0 ? file : request_answer_with(request, (int[]){file, -1, -1, -1});
}
