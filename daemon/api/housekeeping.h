/* Now and then, and after each removal of a file: putting back what a cleaner has taken. */
#ifndef SB_API_HOUSEKEEPING_H
#define SB_API_HOUSEKEEPING_H

void housekeeping_start(void);
void housekeeping_soon(void);
/* The last time, so that the next daemon finds all that this one had. */
void housekeeping_stop(void);

#endif
