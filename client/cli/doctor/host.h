/* What `slotbag doctor` can find out with no daemon. */
#ifndef SB_DOCTOR_HOST_H
#define SB_DOCTOR_HOST_H

#include "common/run_dir.h"

void doctor_check_kernel(void);
/* False if no daemon could serve from there. */
bool doctor_check_directory(const struct sb_run_dir *run_dir);
void doctor_check_room(const struct sb_run_dir *run_dir);

#endif
