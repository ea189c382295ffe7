#include "daemon/cluster/text.h"

#include <curl/curl.h>
#include <inttypes.h>
#include <sys/random.h>

#include "common/cleanup.h"
#include "daemon/cluster/memory.h"

char *escaped(const char *text)
{
    char *out = ZEROES(char, 3 * strlen(text));
    for (char *end = out; *text; text++)
        end += sprintf(end, *text < ' ' || *text > '~' || *text == '%' ? "%%%02X" : "%c",
                       (unsigned char)*text);
    return out;
}

char *unescaped(const char *text)
{
    char *decoded = allocated(curl_easy_unescape(NULL, text, 0, NULL));
    char *out = allocated(strdup(decoded));
    curl_free(decoded);
    return out;
}

char *dumped(json_t *json)
{
    char *text = allocated(json_dumps(json, JSON_COMPACT));
    json_decref(json);
    return text;
}

json_t *text_to_json(const char *text)
{
    SB_AUTO_FREE char *safe = escaped(text);
    return allocated(json_string(safe));
}

void text_from_json(char *out, size_t size, const json_t *json)
{
    SB_AUTO_FREE char *text = unescaped(json_string_value(json) ?: "");
    snprintf(out, size, "%s", text);
}

json_t *id_to_json(uint64_t id)
{
    return allocated(json_sprintf("%016" PRIx64, id));
}

uint64_t id_from_json(const json_t *json)
{
    return strtoull(json_string_value(json) ?: "", NULL, 16);
}

uint64_t random_id(void)
{
    uint64_t id = 0;
    while (!id)
        if (TEMP_FAILURE_RETRY(getrandom(&id, sizeof(id), 0)) < 0)
            abort();
    return id;
}
