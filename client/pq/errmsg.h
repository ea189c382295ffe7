/* The calling thread's text behind slotbag_pq_errmsg(). */
#ifndef SB_PQ_ERRMSG_H
#define SB_PQ_ERRMSG_H

#define SB_PQ_EXPORT __attribute__((visibility("default")))

/* Keeps "what" or "what: cause" as one printable line. */
void sb_pq_explain(const char *what, const char *cause);

/* Both give the code back. The second is for the result of a call to libslotbag, if it failed. */
#define sb_pq_fail(code, what, cause) (sb_pq_explain(what, cause), (code))
int sb_pq_pass_on(int rc);

#endif
