/* The `pick` argument of a borrow. What fails has set an exception. */
#ifndef SBPY_PICKS_H
#define SBPY_PICKS_H

#include "client/python/extension/binding.h"

/* A tuple of str, from a str, an int, or an iterable of those. */
PyObject *sbpy_picks(PyObject *pick);

/* That tuple's text, ending with NULL. It lasts as long as the tuple, and needs PyMem_Free(). */
const char **sbpy_pick_values(PyObject *picks);

/* In request.c. As sbpy_request_new(), for a borrow of these values. */
PyObject *sbpy_request_values_new(struct sbpy_member *member, size_t n, const char *const values[]);

#endif
