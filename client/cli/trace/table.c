#include "client/cli/trace/table.h"

#include <search.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/cli.h"

static size_t key_size; /* tsearch() passes its comparison no context */

static int compare(const void *a, const void *b)
{
    return memcmp(a, b, key_size);
}

void *table_find(const struct table *table, const void *key)
{
    key_size = table->key_size;
    void **node = tfind(key, &table->root, compare);
    return node ? *node : NULL;
}

void *table_get(struct table *table, const void *key)
{
    void *entry = table_find(table, key);
    if (!entry) {
        entry = memcpy(or_die(calloc(1, table->entry_size)), key, table->key_size);
        or_die(tsearch(entry, &table->root, compare));
    }
    return entry;
}

struct walk {
    void (*visit)(void *entry, void *context);
    void *context;
};

static void step(const void *node, VISIT when, void *closure)
{
    const struct walk *walk = closure;
    if (when == postorder || when == leaf)
        walk->visit(*(void *const *)node, walk->context);
}

void table_each(const struct table *table, void (*visit)(void *entry, void *context), void *context)
{
    twalk_r(table->root, step, &(struct walk){visit, context});
}
