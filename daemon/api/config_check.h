/*
 * `slotbagd --check` asks the running daemon about each section of a file. It sends the section and
 * not the file's name, since the daemon may be unable to read a draft.
 */
#ifndef SB_API_CONFIG_CHECK_H
#define SB_API_CONFIG_CHECK_H

#include "daemon/api/config.h"
#include "daemon/api/request.h"

/*
 * 0 if a reload would accept the file, and then it has printed what that would change. 1, with the
 * reason, if the daemon could not be asked.
 */
int config_check_with_daemon(const struct config *config, struct sb_error *error);

int serve_check(struct request *request);
int serve_reload(struct request *request);

#endif
