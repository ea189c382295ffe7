#include "daemon/cluster/etcd_json.h"

#include <inttypes.h>
#include <openssl/evp.h>
#include <string.h>

#include "common/cleanup.h"
#include "daemon/cluster/memory.h"

json_t *etcd_from_number(int64_t number)
{
    return allocated(json_sprintf("%" PRId64, number));
}

json_t *etcd_from_bytes(const void *bytes, size_t size)
{
    SB_AUTO_FREE char *text = allocated(malloc(EVP_ENCODE_LENGTH(size)));
    EVP_EncodeBlock((unsigned char *)text, bytes, (int)size);
    return allocated(json_string(text));
}

json_t *etcd_from_text(const char *text)
{
    return etcd_from_bytes(text, strlen(text));
}

json_t *etcd_prefix_end(const char *prefix)
{
    SB_AUTO_FREE char *end = allocated(strdup(prefix));
    end[strlen(end) - 1]++;
    return etcd_from_text(end);
}

/* Ids are unsigned and revisions signed, and either keeps its bits here. */
int64_t etcd_number(const json_t *object, const char *field)
{
    const json_t *value = json_object_get(object, field);
    return json_is_string(value) ? (int64_t)strtoull(json_string_value(value), NULL, 10)
                                 : json_integer_value(value);
}

char *etcd_bytes(const json_t *object, const char *field, size_t *size)
{
    const char *text = json_string_value(json_object_get(object, field)) ?: "";
    size_t length = strlen(text);
    char *bytes = allocated(malloc(length + 1));
    int count = EVP_DecodeBlock((unsigned char *)bytes, (const unsigned char *)text, (int)length);
    while (length > 0 && text[--length] == '=') /* it counts the padding too */
        count--;
    count = count < 0 ? 0 : count;
    bytes[count] = '\0';
    if (size)
        *size = (size_t)count;
    return bytes;
}
