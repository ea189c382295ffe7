/* Tables of entries that begin with their key, which is compared as bytes. */
#ifndef SB_TRACE_TABLE_H
#define SB_TRACE_TABLE_H

#include <stddef.h>

struct table {
    size_t key_size;
    size_t entry_size;
    void *root;
};

#define TABLE_OF(type)                                                                             \
    {                                                                                              \
        .key_size = sizeof(((type *)0)->key), .entry_size = sizeof(type)                           \
    }

/* NULL if there is none. */
void *table_find(const struct table *table, const void *key);
/* Adds it if there is none, as zeroes but for its key. Entries never move. */
void *table_get(struct table *table, const void *key);
void table_each(const struct table *table, void (*visit)(void *entry, void *context),
                void *context);

#endif
