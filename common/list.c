#include "common/list.h"

#include <stdbool.h>
#include <string.h>

#include "common/cleanup.h"
#include "common/text.h"
#include "common/values.h"

#define BETWEEN_WORDS " ;|" /* each may also be part of a value */
#define OPENING "[({"
#define CLOSING "])}"
#define ALIKE_LENGTH 3 /* words that begin with this many bytes alike are of one sort */
#define INVISIBLE '\v' /* what a character of no width is read as */

struct item {
    char *text;
    bool quoted;
};

struct reader {
    enum sb_list_of of;
    bool in_quotes; /* the whole list was */
    bool in_brackets;
    const char *at;
    const char *end;
    char *room; /* for the text of the next item */
    struct item *items;
    size_t count;
    char separator; /* between the items, or 0 if there is only one and no comma after it */
    char *out;
    char *out_end;
    struct sb_error *error;
};

static bool is_one_of(const char *set, char character)
{
    return character && strchr(set, character);
}

/* The next character, or the ASCII one that it stands for. Gives its length in bytes. */
static size_t peek(const char *at, char *character)
{
    static const struct {
        const char *text;
        char character;
    } alike[] = {
        {"\u00a0", ' '},       {"\u2002", ' '},       {"\u2003", ' '},       {"\u2007", ' '},
        {"\u2009", ' '},       {"\u202f", ' '},       {"\u3000", ' '},       {"\ufeff", INVISIBLE},
        {"\u200b", INVISIBLE}, {"\u200e", INVISIBLE}, {"\u2060", INVISIBLE}, {"\r", '\n'},
        {"\v", '\n'},          {"\f", '\n'},          {"\xc2\x85", '\n'},    {"\u2028", '\n'},
        {"\u2029", '\n'},      {"\uff0c", ','},       {"\u3001", ','},       {"\u060c", ','},
        {"\uff1b", ';'},       {"\u201c", '"'},       {"\u201d", '"'},       {"\u201e", '"'},
        {"\u2018", '\''},      {"\u2019", '\''},
    };
    *character = *at;
    for (size_t i = 0; (*at < ' ' || *at > '~') && i < SB_LENGTH(alike); i++) {
        if (!strncmp(at, alike[i].text, strlen(alike[i].text))) {
            *character = alike[i].character;
            return strlen(alike[i].text);
        }
    }
    return 1;
}

static bool is_blank(char character)
{
    return character == INVISIBLE || is_one_of(SB_SPACE, character);
}

static void trim(struct reader *reader)
{
    const char *first = NULL;
    const char *end = reader->at;
    for (const char *at = reader->at; at < reader->end;) {
        char character = 0;
        size_t length = peek(at, &character);
        if (!is_blank(character)) {
            first = first ? first : at;
            end = at + length;
        }
        at += length;
    }
    reader->at = first ? first : end;
    reader->end = end;
}

/* Drops brackets round the list, but not those of "[::1]", "[::1]:80,[::2]" or "{id}". */
static void drop_brackets(struct reader *reader)
{
    size_t length = (size_t)(reader->end - reader->at);
    const char *opening = length >= 2 ? strchr(OPENING, *reader->at) : NULL;
    if (!opening || reader->end[-1] != CLOSING[opening - OPENING])
        return;
    const char *inside = reader->at + 1;
    size_t inside_length = length - 2;
    bool has_quotes = strcspn(inside, "\"'") < inside_length;
    if (!has_quotes && memchr(inside, reader->end[-1], inside_length))
        return;
    bool is_one_word = !has_quotes && strcspn(inside, "," BETWEEN_WORDS SB_SPACE) >= inside_length;
    if (is_one_word && strspn(inside, SB_DIGITS "-") < inside_length &&
        (*opening != '[' || strstr(inside, "::")))
        return;
    reader->in_brackets = true;
    reader->at++;
    reader->end--;
}

static int refuse_empty(const struct reader *reader)
{
    return sb_fail(reader->error, -EINVAL, "the list has an empty value");
}

static const char *name_of(char separator)
{
    return separator == ','    ? "commas"
           : separator == '\n' ? "line breaks"
           : separator == '\t' ? "tabs"
           : separator == ';'  ? "semicolons"
                               : "spaces";
}

/* Two sorts of separator make a table, whose rows may well be what was meant. */
static int read_gap(struct reader *reader)
{
    static const char by_strength[] = " \t;\n,";
    const char *strongest = NULL;
    for (char character = 0; reader->at < reader->end;) {
        size_t length = peek(reader->at, &character);
        const char *found = strchr(by_strength, character == INVISIBLE ? ' ' : character);
        if (!found)
            break;
        if (character == ',' && (!reader->count || (strongest && *strongest == ',')))
            return refuse_empty(reader);
        strongest = !strongest || found > strongest ? found : strongest;
        reader->at += length;
    }
    bool is_last = reader->at >= reader->end;
    if (!reader->count || (is_last && (reader->separator || !strongest || *strongest != ',')))
        return 0;
    if (!strongest)
        return sb_fail(reader->error, -EINVAL,
                       "'%.32s' follows a closing quote; put a comma before it, or double a quote "
                       "that is part of a value",
                       reader->at);
    if (reader->separator && reader->separator != *strongest)
        return sb_fail(reader->error, -EINVAL,
                       "the list has both %s and %s between its items, as a table has; give one "
                       "column, or put a comma after every item",
                       name_of(reader->separator), name_of(*strongest));
    reader->separator = *strongest;
    return 0;
}

/* A straight quote is closed only by its like, so that a curly one can be part of a value. */
static int read_quoted(struct reader *reader, char quote)
{
    const char *start = reader->at;
    char character = 0;
    bool curly = *start != quote;
    reader->at += peek(start, &character);
    while (reader->at < reader->end) {
        const char *at = reader->at;
        size_t length = peek(at, &character);
        bool escapes = reader->in_brackets && *at == '\\'; /* as in JSON and Python */
        if (escapes && !is_one_of("\\\"'/", at[1]))
            return sb_fail(
                reader->error, -EINVAL,
                "'%.6s' is an escape, which a list cannot have; write the character itself", at);
        if (escapes || (*at == quote && at[1] == quote)) {
            reader->at++;
        } else if (*at == quote || (curly && character == quote)) {
            reader->at += length;
            return 0;
        }
        *reader->room++ = *reader->at++;
    }
    return sb_fail(reader->error, -EINVAL, "the quote of %.32s is not closed", start);
}

static void read_bare(struct reader *reader)
{
    for (char character = 0; reader->at < reader->end;) {
        size_t length = peek(reader->at, &character);
        if (is_one_of(",\n\t", character))
            break;
        if (is_one_of("\"'", character)) /* an apostrophe stays as it is */
            reader->room = mempcpy(reader->room, reader->at, length);
        else if (character != INVISIBLE)
            *reader->room++ = character;
        reader->at += length;
    }
    while (reader->room[-1] == ' ')
        reader->room--;
}

static int read_items(struct reader *reader)
{
    int rc = 0;
    while ((rc = read_gap(reader)) == 0 && reader->at < reader->end) {
        char first = 0;
        peek(reader->at, &first);
        struct item item = {.text = reader->room, .quoted = is_one_of("\"'", first)};
        if (!item.quoted)
            read_bare(reader);
        else if ((rc = read_quoted(reader, first)) < 0)
            break;
        *reader->room++ = '\0';
        reader->items[reader->count++] = item;
    }
    return rc;
}

/* Quotes keep what looks like a range from being one. */
static char *write_item(char *out, const char *item, size_t length, bool literal)
{
    SB_AUTO_FREE char *text = strndup(item, length);
    bool is_range = text && sb_is_range(text);
    bool plain = is_range ? !literal
                          : strspn(item, SB_ALPHANUMERIC "!#$%&*+-./:<=>?@^_~") >= length &&
                                !memmem(item, length, "..", 2) && !(length == 1 && *item == '-');
    if (!plain)
        *out++ = '"';
    for (size_t i = 0; i < length; i++) {
        if (item[i] == '"')
            *out++ = '"';
        if (!plain || !is_one_of(SB_SPACE, item[i]))
            *out++ = item[i];
    }
    return stpcpy(out, plain ? "," : "\",");
}

static char *allocate_stored(const char *text)
{
    return calloc(strlen(text) + 1, sizeof("\"\"\"\","));
}

static void drop_last_comma(char *stored)
{
    char *last = strrchr(stored, ',');
    if (last && (*stored != '"' || last != strchr(stored, ',')))
        *last = '\0';
}

/* "0–3", as a word processor writes a range. */
static void straighten_dash(char *item)
{
    static const char *const dashes[] = {"\u2010", "\u2011", "\u2013", "\u2014", "\u2212"};
    char *dash = item + strspn(item, SB_DIGITS " ");
    for (size_t i = 0; dash > item && i < SB_LENGTH(dashes); i++) {
        size_t length = strlen(dashes[i]);
        if (!strncmp(dash, dashes[i], length) && dash[length] &&
            !dash[length + strspn(dash + length, SB_DIGITS " ")]) {
            *dash = '-';
            memmove(dash + 1, dash + length, strlen(dash + length) + 1);
        }
    }
}

/* What another program would have expanded: "0..3", "gpu{0..3}", "node[1-4]", "db1-db4", "0\n1". */
static bool is_shorthand(const char *item)
{
    if (!strcmp(item, "-") || strstr(item, "\u2026") || (!item[strspn(item, ". ")] && item[1]))
        return true;
    if (!item[strspn(item, SB_DIGITS ". \\n")] && (strstr(item, "..") || strstr(item, "\\n")))
        return true;
    size_t stem = strcspn(item, SB_DIGITS);
    const char *dash = item + stem + strspn(item + stem, SB_DIGITS);
    if (stem && dash > item + stem && *dash == '-' && !strncmp(dash + 1, item, stem) &&
        dash[1 + stem] && !dash[1 + stem + strspn(dash + 1 + stem, SB_DIGITS)])
        return true;
    for (const char *at = item; (at = strpbrk(at, "[{")); at++) {
        size_t length = strspn(at + 1, SB_DIGITS ".-");
        if (is_one_of("]}", at[1 + length]) &&
            (memchr(at + 1, '-', length) || memmem(at + 1, length, "..", 2)))
            return true;
    }
    return false;
}

static int check_bare(const struct reader *reader, const char *item)
{
    int depth = 0;
    for (const char *at = item; *at && depth >= 0; at++) {
        depth += is_one_of(OPENING, *at) - is_one_of(CLOSING, *at);
        if ((unsigned char)*at < ' ')
            return sb_fail(reader->error, -EINVAL,
                           "'%.32s' has a control character; have the command print no colours",
                           item);
    }
    if (depth || is_shorthand(item))
        return sb_fail(reader->error, -EINVAL,
                       "'%.64s' %s; write a list as 0,1,2, a range as 0-2, and such a value in "
                       "quotes with a comma after it",
                       item, depth ? "has a bracket without its partner" : "would be one value");
    return 0;
}

static int add_item(struct reader *reader, char *item, bool quoted)
{
    if (!*item)
        return refuse_empty(reader);
    if (strchr(item, ','))
        return sb_fail(reader->error, -EINVAL,
                       "'%.64s' has a comma, which no value may; leave out the quotes if it is "
                       "several",
                       item);
    int rc = quoted ? 0 : check_bare(reader, item);
    if (rc == 0)
        reader->out_end = write_item(reader->out_end, item, strlen(item), quoted);
    return rc;
}

static const char *next_word(const char *word)
{
    word += strcspn(word, BETWEEN_WORDS);
    return word + strspn(word, BETWEEN_WORDS);
}

/* Whether two words are of one sort: "0 1-3", "db1 db2" or "GPU-aa GPU-bb", but not "Tesla T4". */
static bool are_alike(const char *first, const char *second)
{
    size_t lengths[] = {strcspn(first, BETWEEN_WORDS), strcspn(second, BETWEEN_WORDS)};
    size_t stem = strcspn(first, SB_DIGITS BETWEEN_WORDS);
    if (!strncmp(first, second, stem) && is_one_of(SB_DIGITS, first[stem]) &&
        is_one_of(SB_DIGITS, second[stem]) &&
        stem + strspn(first + stem, SB_DIGITS "-") == lengths[0] &&
        stem + strspn(second + stem, SB_DIGITS "-") == lengths[1])
        return true;
    size_t key = strcspn(first, "=" BETWEEN_WORDS);
    size_t shared = key < lengths[0] ? key + 1 : ALIKE_LENGTH;
    return *first != '-' && shared <= lengths[0] && !strncmp(first, second, shared);
}

static bool is_series(const char *item)
{
    const char *word = next_word(item);
    if (!*word)
        return false;
    while (*word && are_alike(item, word))
        word = next_word(word);
    return !*word;
}

/* "a;b" or "a; b", but neither "db=a;user=b" nor "a b;c". */
static bool has_only_semicolons_between(const char *item)
{
    for (const char *word = item; *next_word(word); word = next_word(word))
        if (!memchr(word, ';', (size_t)(next_word(word) - word)))
            return false;
    return !strchr(item, '=');
}

static int add_words(struct reader *reader, char *item)
{
    int rc = 0;
    char *rest = NULL;
    for (char *word = strtok_r(item, BETWEEN_WORDS, &rest); rc == 0 && word;
         word = strtok_r(NULL, BETWEEN_WORDS, &rest))
        rc = add_item(reader, word, false);
    return rc;
}

/* Spaces and semicolons separate only where they cannot have been meant as part of a value. */
static int add_bare(struct reader *reader, char *item)
{
    if (reader->separator == '\n' && is_one_of("-*", *item) && item[1] == ' ')
        item += 1 + strspn(item + 1, " "); /* a bullet */
    straighten_dash(item);
    if (reader->separator == '\n' && sb_is_range(item)) /* such as the USB port 1-2 */
        return sb_fail(reader->error, -EINVAL,
                       "the line '%.64s' could be a range or a value; put commas between ranges, "
                       "or quotes round such a value",
                       item);
    if (!strpbrk(item, BETWEEN_WORDS) || sb_is_range(item))
        return add_item(reader, item, false);
    bool is_alone = !reader->separator;
    bool series = is_series(item);
    bool may_be_several = is_alone || (reader->separator == '\n' && !*next_word(item));
    if (reader->of == SB_LIST_OF_NAMES || (is_alone && series) ||
        (may_be_several && !reader->in_quotes && has_only_semicolons_between(item)))
        return add_words(reader, item);
    bool is_dsn = strchr(item, '=') && !strchr(item, ' ');
    if (!series && reader->separator != ' ' && (!is_alone || reader->in_quotes || is_dsn))
        return add_item(reader, item, false);
    return sb_fail(reader->error, -EINVAL,
                   "'%.64s' could be one value or several; put commas between several, or write "
                   "one in quotes with a comma after it: \"%.64s\",",
                   item, item);
}

/* As psql prints, and `nvidia-smi --format=csv` without noheader. */
static bool has_heading(const struct reader *reader)
{
    const struct item *items = reader->items;
    for (size_t i = 0; reader->separator == '\n' && i < 2 && i < reader->count; i++)
        if (!items[i].quoted && strlen(items[i].text) > 1 &&
            !items[i].text[strspn(items[i].text, "-=+| ")])
            return true;
    if (reader->separator != '\n' || reader->count < 2 || items[0].quoted ||
        strpbrk(items[0].text, SB_DIGITS) || !strpbrk(items[1].text, SB_DIGITS) ||
        are_alike(items[1].text, items[0].text))
        return false;
    for (size_t i = 2; i < reader->count; i++)
        if (!are_alike(items[1].text, items[i].text))
            return false;
    return true;
}

static int add_items(struct reader *reader)
{
    if (reader->of == SB_LIST_OF_VALUES && has_heading(reader))
        return sb_fail(reader->error, -EINVAL,
                       "the first line, '%.64s', looks like a heading; leave it out, or put "
                       "commas between the values",
                       reader->items[0].text);
    int rc = 0;
    for (const struct item *item = reader->items; rc == 0 && item < reader->items + reader->count;
         item++)
        rc = item->quoted ? add_item(reader, item->text, true) : add_bare(reader, item->text);
    if (rc == 0 && !*reader->out)
        return sb_fail(reader->error, -EINVAL, "the list is empty");
    return rc;
}

static int read_list(struct reader *reader, const char *text)
{
    reader->at = text;
    reader->end = text + strlen(text);
    reader->count = 0;
    trim(reader);
    drop_brackets(reader);
    return read_items(reader);
}

int sb_list_rewrite(const char *text, enum sb_list_of of, char **stored, struct sb_error *error)
{
    size_t size = strlen(text) + 1;
    SB_AUTO_FREE char *room = calloc(2, size); /* it is read twice if it is all in quotes */
    SB_AUTO_FREE struct item *items = calloc(size / 2 + 1, sizeof(*items));
    SB_AUTO_FREE char *out = allocate_stored(text);
    if (!room || !items || !out)
        return sb_fail(error, -ENOMEM, "out of memory");
    struct reader reader = {
        .of = of, .room = room, .items = items, .out = out, .out_end = out, .error = error};
    int rc = read_list(&reader, text);
    if (rc == 0 && reader.count == 1 && items->quoted && !reader.separator && !reader.in_brackets) {
        reader.in_quotes = true;
        rc = read_list(&reader, items->text);
    }
    if (rc == 0)
        rc = add_items(&reader);
    if (rc < 0)
        return rc;
    drop_last_comma(out);
    *stored = strdup(out);
    return *stored ? 0 : sb_fail(error, -ENOMEM, "out of memory");
}

char *sb_list_quote_items(const char *text)
{
    char *stored = allocate_stored(text);
    for (char *end = stored; stored && *(text += strspn(text, "," SB_SPACE));) {
        size_t length = strcspn(text, ",");
        text = sb_trim(text, &length);
        end = write_item(end, text, length, false);
        text += length;
    }
    if (stored)
        drop_last_comma(stored);
    return stored;
}
