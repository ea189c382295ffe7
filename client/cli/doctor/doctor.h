/* What the parts of `slotbag doctor` share. */
#ifndef SB_DOCTOR_DOCTOR_H
#define SB_DOCTOR_DOCTOR_H

#include "client/cli/report.h"

enum grade {
    GRADE_OK,
    GRADE_WARN, /* it works, but worse than it could, or not for long */
    GRADE_FAIL,
};

void doctor_find(enum grade grade, const char *topic, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* A further line of the last finding. */
void doctor_add(const char *format, ...) __attribute__((format(printf, 1, 2)));
bool doctor_found_failure(void);

void doctor_check_kernel(void);
/* False if no daemon could serve from there. */
bool doctor_check_directory(const struct sb_run_dir *run_dir);
void doctor_check_room(const struct sb_run_dir *run_dir);

void doctor_check_circles(const struct reports *reports);

#endif
