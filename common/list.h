/*
 * Lists as commands print them and as people paste them. Each is rewritten once, into the form
 * that is stored and that values.h reads: commas between the items, and double quotes round any
 * item that is not plain, with a quote inside it doubled. No item has a comma. A lone item in
 * quotes has a comma after it, since quotes round a whole list are dropped.
 *
 * Rewriting the stored form gives the same text again.
 */
#ifndef SB_COMMON_LIST_H
#define SB_COMMON_LIST_H

#include "common/error.h"

enum sb_list_of {
    SB_LIST_OF_VALUES,
    SB_LIST_OF_NAMES, /* which have no spaces, so a space always separates two */
};

/* Gives the stored form, to be freed. -EINVAL comes with advice. */
int sb_list_rewrite(const char *text, enum sb_list_of of, char **stored, struct sb_error *error);

/*
 * The stored form of a list in which only commas separate items, and all else but the space round
 * an item is part of it, as in a version 1 record. To be freed; NULL if there is no memory.
 */
char *sb_list_quote_items(const char *text);

#endif
