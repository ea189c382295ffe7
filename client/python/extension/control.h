#ifndef SBPY_CONTROL_H
#define SBPY_CONTROL_H

#include "client/python/extension/binding.h"

/* The module's functions that ask the daemon, or read the table of settings. */
extern PyMethodDef sbpy_control_functions[];

#endif
