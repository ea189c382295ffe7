/* How `slotbag doctor` prints what it finds. */
#ifndef SB_DOCTOR_FINDINGS_H
#define SB_DOCTOR_FINDINGS_H

#include <stdbool.h>

enum grade {
    GRADE_OK,
    GRADE_WARN, /* it works, but worse than it could, or not for long */
    GRADE_FAIL,
    GRADE_NONE,
};

void doctor_find(enum grade grade, const char *topic, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* A further line of the last finding. */
#define doctor_add(...) doctor_find(GRADE_NONE, "", __VA_ARGS__)
bool doctor_found_failure(void);

#endif
