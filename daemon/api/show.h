/* Writing pools' settings as sections of the configuration file. */
#ifndef SB_API_SHOW_H
#define SB_API_SHOW_H

#include "daemon/api/request.h"

int serve_show(struct request *request);

#endif
