#ifndef SBPY_CONTROL_H
#define SBPY_CONTROL_H

#include "client/python/extension/binding.h"

/* control(what, name, pairs=(), timeout=None, environment=None) gives the daemon's remark, or its
 * report. */
PyObject *sbpy_control(PyObject *module, PyObject *args);
/* shown_settings(*pairs) checks a new pool's settings, and gives all but its passwords. */
PyObject *sbpy_shown_settings(PyObject *module, PyObject *pairs);
/* environment(*pairs) gives what a create with these settings would send of ours now. */
PyObject *sbpy_environment(PyObject *module, PyObject *pairs);

#endif
