/* Users' text in etcd, whose JSON must be UTF-8: each odd byte, and each '%', is written as %XX. */
#ifndef SB_CLUSTER_TEXT_H
#define SB_CLUSTER_TEXT_H

#include <jansson.h>
#include <stdint.h>

/* What these give is to be freed. */
char *escaped(const char *text);
char *unescaped(const char *text);
char *dumped(json_t *json); /* takes the JSON */

json_t *text_to_json(const char *text);
/* What does not fit is cut off, and anything but a string gives "". */
void text_from_json(char *out, size_t size, const json_t *json);

/* As 16 hexadecimal digits, since JSON's numbers are not that large. */
json_t *id_to_json(uint64_t id);
uint64_t id_from_json(const json_t *json);
uint64_t random_id(void);

#endif
