/* How the gateway writes values: 64-bit numbers as strings, bytes as base64, and zeroes not at all.
 */
#ifndef SB_CLUSTER_ETCD_JSON_H
#define SB_CLUSTER_ETCD_JSON_H

#include <jansson.h>
#include <stdint.h>

json_t *etcd_from_number(int64_t number);
json_t *etcd_from_bytes(const void *bytes, size_t size);
json_t *etcd_from_text(const char *text);
/* The first key that does not begin with the prefix, which ends with '/'. */
json_t *etcd_prefix_end(const char *prefix);

int64_t etcd_number(const json_t *object, const char *field);
/* To be freed. A NUL follows the bytes. `size` may be NULL. */
char *etcd_bytes(const json_t *object, const char *field, size_t *size);

#endif
