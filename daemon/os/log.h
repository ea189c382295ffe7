/* The log: one line an event, on standard error unless it has been given a file. */
#ifndef SB_OS_LOG_H
#define SB_OS_LOG_H

/* Whatever is in the arguments, the result is one printable line. */
void log_line(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* For what a client can cause at will: at most one such line a second. */
void log_seldom(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Logs to a file in the directory from now on. Two generations of it are kept. */
void log_to_file(int directory);
/* Starts the file again if it was removed. */
void log_recreate(int directory);
int log_descriptor(void);

#endif
