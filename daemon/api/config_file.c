/* Reads the configuration file line by line. Each error names its file and line. */
#include "daemon/api/config_file.h"

#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "common/cleanup.h"
#include "common/limits.h"
#include "common/text.h"
#include "daemon/api/config_escape.h"
#include "daemon/os/array.h"

#define FILE_LIMIT ((size_t)4 << 20)
#define LINE_LIMIT SB_SETTINGS_SIZE
#define SPACE " \t\f\v"
#define COMMENT ";#"
#define QUOTES "\"'"
#define BYTE_ORDER_MARK "\xef\xbb\xbf"
#define NO_BREAK_SPACE "\xc2\xa0"
#define SEPARATORS "=:"

struct parser {
    struct config *config;
    char *rest;
    int line;
    char *list;      /* values, until the line after their last */
    bool unfinished; /* the list's last line ended with a comma or a backslash */
    size_t indent;   /* of the last line that began a setting */
    struct sb_error *error;
};

static bool is_one_of(const char *set, char letter)
{
    return letter && strchr(set, letter);
}

static void cut_at(const char *start, char *end)
{
    while (end > start && is_one_of(SPACE, end[-1]))
        end--;
    *end = '\0';
}

static struct config_pool *current(const struct parser *parser)
{
    return parser->config->count ? &parser->config->pools[parser->config->count - 1] : NULL;
}

static int at_line(const struct config *config, int line, int rc, struct sb_error *error)
{
    size_t length = strlen(config->path);
    const char *tail =
        config->path + (length > 160 ? length - 160 : 0); /* leave room for the cause */
    return rc < 0 ? sb_fail(error, rc, "%s:%d: %s", tail, line, error->text) : 0;
}

int config_blame(const struct config *config, const struct config_pool *pool, int rc,
                 struct sb_error *error)
{
    if (rc >= 0)
        return 0;
    struct sb_error ignored;
    int key = sb_settings_key(error->text, strcspn(error->text, ":"), &ignored);
    sb_fail(error, rc, "[%s] %s", pool->name, error->text);
    return at_line(config, key >= 0 && pool->lines[key] ? pool->lines[key] : pool->line, rc, error);
}

static int put_setting(struct config_pool *pool, enum sb_key key, const char *value,
                       struct sb_error *error)
{
    bool keeps_spaces = sb_setting_table[key].form == SB_FORM_PASSWORD; /* from inside quotes */
    value += keeps_spaces ? 0 : strspn(value, SPACE);
    size_t length = strlen(value);
    while (!keeps_spaces && length && strchr(SPACE, value[length - 1]))
        length--;
    free(pool->as_typed[key]);
    pool->as_typed[key] = strndup(value, length);
    return pool->as_typed[key] ? sb_settings_put(&pool->settings, key, value, error)
                               : sb_fail_errno(error, "%s", sb_setting_table[key].name);
}

static int finish_list(struct parser *parser)
{
    SB_AUTO_FREE char *list = parser->list;
    parser->list = NULL;
    if (!list)
        return 0;
    struct config_pool *pool = current(parser);
    int rc = put_setting(pool, SB_SET_VALUES, list, parser->error);
    return config_blame(parser->config, pool, rc, parser->error);
}

static int finish_pool(struct parser *parser)
{
    struct config_pool *pool = current(parser);
    int rc = finish_list(parser);
    if (rc < 0 || !parser->config->count)
        return rc;
    SB_AUTO_FREE char *packed = NULL;
    rc = sb_settings_finish(&pool->settings, parser->error);
    if (rc == 0)
        rc = sb_settings_pack(&pool->settings, &packed, parser->error);
    return config_blame(parser->config, pool, rc, parser->error);
}

static int add_pool(struct parser *parser, char *header)
{
    struct config *config = parser->config;
    struct sb_error *error = parser->error;
    char *name = header + 1 + strspn(header + 1, SPACE);
    char *end = strchr(name, ']');
    if (!end || (end[1] && !is_one_of(COMMENT, end[1])))
        return sb_fail(error, -EINVAL,
                       "a section is a pool's name in brackets, on a line of its own");
    cut_at(name, end);
    int rc = sb_check_name(name, error);
    for (uint32_t i = 0; rc == 0 && i < config->count; i++)
        if (!strcmp(config->pools[i].name, name))
            rc = sb_fail(error, -EINVAL, "[%s] is also at line %d", name, config->pools[i].line);
    if (rc == 0 && config->count == SB_MAX_POOLS)
        rc = sb_fail(error, -EINVAL, "a daemon has at most %u pools", SB_MAX_POOLS);
    if (rc == 0 && !ARRAY_GROW(config->pools, config->room, config->count + 1))
        rc = sb_fail(error, -ENOMEM, "out of memory");
    if (rc < 0)
        return rc;
    struct config_pool *pool = &config->pools[config->count++];
    snprintf(pool->name, sizeof(pool->name), "%s", name);
    pool->line = parser->line;
    return 0;
}

static bool ends_with_comma(const char *list)
{
    return *list && list[strlen(list) - 1] == ',';
}

/* A list goes on if it is unfinished or the line is indented further, unless that is a setting. */
static bool continues_list(const struct parser *parser, const char *text, size_t indent)
{
    struct sb_error ignored;
    size_t key_length = strcspn(text, SEPARATORS);
    if (!parser->list || (text[key_length] && sb_settings_key(text, key_length, &ignored) >= 0))
        return false;
    if (strchr(text, '=') && !is_one_of(QUOTES, *text))
        return false; /* more likely a misspelt setting than a value */
    return parser->unfinished || indent > parser->indent;
}

static bool is_header(const struct parser *parser, const char *text)
{
    /* "[::1]:80" may well be the next value. */
    return *text == '[' && !(parser->list && strcspn(text, ":") < strcspn(text, "]"));
}

static char *take_line(struct parser *parser)
{
    char *line = parser->rest;
    char *end = line + strcspn(line, "\r\n");
    parser->rest = end + (end[0] == '\r' && end[1] == '\n' ? 2 : *end != '\0');
    *end = '\0';
    parser->line++;
    return line + (strncmp(line, BYTE_ORDER_MARK, 3) ? 0 : 3);
}

/* A comment starts the line or follows a space, outside the quotes round a value. */
static void drop_comment(char *text)
{
    char *value = text + (is_one_of(QUOTES, *text) ? 0 : strcspn(text, SEPARATORS));
    value += strspn(value, SEPARATORS SPACE);
    const char *closing = is_one_of(QUOTES, *value) ? strchr(value + 1, *value) : NULL;
    char *at = text;
    for (; *(at += strcspn(at, COMMENT)); at++) {
        bool quoted = closing && at > value && at < closing;
        if (!quoted && (at == text || is_one_of(SPACE, at[-1])))
            break;
    }
    cut_at(text, at);
}

static bool is_command(int key)
{
    return key >= 0 && sb_setting_table[key].form == SB_FORM_COMMAND;
}

/* "a,b; spare" and "0-3#gpus" must not become values in silence. "db=a;user=b" is one. */
static int refuse_glued_comment(const char *value, const char *name, struct sb_error *error)
{
    const char *after_numbers = value + strspn(value, "0123456789,-" SPACE);
    for (const char *at = value; *(at += strcspn(at, COMMENT)); at++)
        if (!at[1] || is_one_of(SPACE, at[1]) || (at == after_numbers && at > value))
            return sb_fail(error, -EINVAL,
                           "%s: '%c' needs a space before it to start a comment, or quotes round "
                           "the value to be part of it",
                           name, *at);
    return 0;
}

static bool is_all_in_quotes(const char *value)
{
    return is_one_of(QUOTES, *value) && strchr(value + 1, *value) == value + strlen(value) - 1;
}

/* Quotes are not needed. Those round a whole value are dropped; any others would be kept in it. */
static int unquote(char *value, const char *name, struct sb_error *error)
{
    size_t length = strlen(value);
    bool curly = !strncmp(value, "“", 3) || !strncmp(value, "‘", 3);
    if (!is_one_of(QUOTES, *value) && !curly)
        return refuse_glued_comment(value, name, error);
    if (!is_all_in_quotes(value))
        return sb_fail(error, -EINVAL, "%s: quotes must go round the whole value, or be left out",
                       name);
    memmove(value, value + 1, length - 2);
    value[length - 2] = '\0';
    return 0;
}

/* The shell reads a command's own quotes and comments. */
static int unquote_command(char *value, const char *name, struct sb_error *error)
{
    if (is_all_in_quotes(value))
        return unquote(value, name, error);
    if (!strstr(value, " ;") && !strstr(value, "\t;"))
        return 0;
    return sb_fail(error, -EINVAL,
                   "%s: ' ;' could start a comment or a command; write 'a; b', or '# comment'",
                   name);
}

/* As in a shell script. One that is part of a word, as in C:\, is not meant so. */
static bool drop_final_backslash(char *text)
{
    char *last = strrchr(text, '\\');
    if (!last || last[1] || (last > text && !is_one_of("," SPACE, last[-1])))
        return false;
    cut_at(text, last);
    return true;
}

/* Now, so that an error gets this line. */
static int check_further_line(const char *items, struct sb_error *error)
{
    SB_AUTO_FREE char *list = NULL;
    SB_AUTO_SETTINGS struct sb_settings scratch = {0};
    if (asprintf(&list, "%s%s", items, ends_with_comma(items) ? "" : ",") < 0)
        return sb_fail_errno(error, "values");
    return sb_settings_put(&scratch, SB_SET_VALUES, list, error);
}

/* The list's own reader takes the quotes of single values. */
static int unquote_list(char *line, const char *name, struct sb_error *error)
{
    if (!is_one_of(QUOTES, *line))
        return refuse_glued_comment(line, name, error);
    return is_all_in_quotes(line) && strchr(line, ',') ? unquote(line, name, error) : 0;
}

static int extend_list(struct parser *parser, char *more)
{
    bool backslash = drop_final_backslash(more);
    int rc = unquote_list(more, "values", parser->error);
    const char *items = more + (*more == ',');
    if (rc == 0 && *items && parser->list && *parser->list)
        rc = check_further_line(items, parser->error);
    if (rc < 0)
        return rc;
    parser->unfinished = backslash || ends_with_comma(more);
    const char *list = parser->list ? parser->list : "";
    const char *comma = !*list || ends_with_comma(list) || *more == ',' ? "" : ",";
    char *longer = NULL;
    if (strlen(list) > SB_SETTINGS_SIZE)
        return sb_fail(parser->error, -EINVAL, "values: the list is longer than %s",
                       sb_size_text(SB_SETTINGS_SIZE).text);
    if (asprintf(&longer, "%s%s%s", list, comma, more) < 0)
        return sb_fail_errno(parser->error, "values");
    free(parser->list);
    parser->list = longer;
    return 0;
}

static int take_setting(struct parser *parser, char *name)
{
    struct config_pool *pool = current(parser);
    struct sb_error *error = parser->error;
    char *value = name + strcspn(name, SEPARATORS);
    if (*name == '[')
        return sb_fail(error, -EINVAL, "'%.64s' is not a pool's name; indent it if it is a value",
                       name);
    if (!*value)
        return sb_fail(error, -EINVAL, "'%s' is not of the form setting = value",
                       sb_quote(name).text);
    cut_at(name, value++);
    value += strspn(value, SPACE);
    cut_at(value, value + strlen(value));
    if (!pool)
        return sb_fail(error, -EINVAL, "%s: a [pool] section must come first", sb_quote(name).text);
    size_t length = config_escaped_name_length(name);
    bool is_escaped = length > 0;
    int key = sb_settings_key(name, is_escaped ? length : strlen(name), error);
    if (key < 0)
        return key;
    if (pool->lines[key])
        return sb_fail(error, -EINVAL, "%s: it is also at line %d", name, pool->lines[key]);
    pool->lines[key] = parser->line;
    if (key == SB_SET_VALUES && !is_escaped)
        return extend_list(parser, value);
    int rc = 0;
    if (is_escaped && is_all_in_quotes(value))
        unquote(value, name, error);
    if (is_escaped)
        rc = config_unescape(value, name, error);
    else if (!sb_is_list(sb_setting_table[key].form))
        rc = is_command(key) ? unquote_command(value, name, error) : unquote(value, name, error);
    else
        rc = unquote_list(value, name, error);
    return rc < 0 ? rc : put_setting(pool, (enum sb_key)key, value, error);
}

static int parse_line(struct parser *parser)
{
    char *line = take_line(parser);
    size_t indent = strspn(line, SPACE);
    char *text = line + indent;
    struct sb_error ignored;
    size_t escaped = config_escaped_name_length(text);
    if (!is_command(sb_settings_key(text, strcspn(text, SEPARATORS), &ignored)) &&
        sb_settings_key(text, escaped, &ignored) < 0)
        drop_comment(text);
    if (!*text)
        return 0;
    int rc = 0;
    if (strlen(text) >= LINE_LIMIT) {
        rc = sb_fail(parser->error, -EINVAL, "%.20s...: the line is longer than %s",
                     sb_quote(text).text, sb_size_text(LINE_LIMIT).text);
    } else if (is_header(parser, text)) {
        if ((rc = finish_pool(parser)) < 0)
            return rc; /* it names a line of that pool */
        rc = add_pool(parser, text);
    } else if (continues_list(parser, text, indent)) {
        rc = extend_list(parser, text);
    } else {
        if ((rc = finish_list(parser)) < 0)
            return rc; /* it names the list's first line */
        parser->indent = indent;
        rc = take_setting(parser, text);
    }
    return at_line(parser->config, parser->line, rc, parser->error);
}

static void replace_no_break_spaces(char *text)
{
    size_t length = strlen(NO_BREAK_SPACE);
    char *out = text;
    for (const char *at = text; *at; out++) {
        bool is_space = !strncmp(at, NO_BREAK_SPACE, length);
        *out = (char)(is_space ? ' ' : *at);
        at += is_space ? length : 1;
    }
    *out = '\0';
}

static int read_text(const char *path, char *text, struct sb_error *error)
{
    FILE *file = fopen(path, "re");
    if (!file)
        return sb_fail_errno(error, "cannot open %s", path);
    size_t length = fread(text, 1, FILE_LIMIT + 1, file);
    int rc = ferror(file) ? sb_fail_errno(error, "cannot read %s", path) : 0;
    fclose(file);
    if (rc == 0 && length > FILE_LIMIT)
        return sb_fail(error, -EFBIG, "%s is larger than %s", path, sb_size_text(FILE_LIMIT).text);
    if (rc == 0 && strlen(text) < length) {
        int line = 1;
        for (const char *at = text; *at; at++)
            line += *at == '\n';
        return sb_fail(error, -EINVAL, "%s:%d: it has NUL bytes, as UTF-16 does; save it as UTF-8",
                       path, line);
    }
    if (rc == 0)
        replace_no_break_spaces(text);
    return rc;
}

int config_read(const char *path, struct config *config, struct sb_error *error)
{
    *config = (struct config){.path = path};
    SB_AUTO_FREE char *text = calloc(1, FILE_LIMIT + 2);
    int rc = text ? read_text(path, text, error) : sb_fail_errno(error, "cannot read %s", path);
    if (rc < 0)
        return rc;
    struct stat file;
    config->is_public = stat(path, &file) == 0 && file.st_mode & S_IROTH;
    struct parser parser = {.config = config, .rest = text, .error = error};
    while (rc == 0 && *parser.rest)
        rc = parse_line(&parser);
    if (rc == 0)
        rc = finish_pool(&parser);
    free(parser.list);
    return rc;
}

bool config_line_gives(const char *line, enum sb_key key, const char *text)
{
    SB_AUTO_FREE char *copy = strdup(line);
    struct config config = {.path = "", .pools = calloc(1, sizeof(struct config_pool))};
    config.count = config.pools != NULL;
    struct parser parser = {.config = &config, .rest = copy, .error = &(struct sb_error){""}};
    if (copy)
        replace_no_break_spaces(copy);
    bool gives = copy && config.count && parse_line(&parser) == 0 && finish_list(&parser) == 0 &&
                 config.pools->settings.text[key] &&
                 !strcmp(config.pools->settings.text[key], text);
    free(parser.list);
    config_free(&config);
    return gives;
}

void config_free(struct config *config)
{
    for (uint32_t i = 0; i < config->count; i++) {
        sb_settings_free(&config->pools[i].settings);
        for (int key = 0; key < SB_KEY_COUNT; key++)
            sb_free_secret(config->pools[i].as_typed[key]);
    }
    free(config->pools);
}
