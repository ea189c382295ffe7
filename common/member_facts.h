/* The last argument of the daemon's probe `member`. As a string it is `comm`. Only append. */
#ifndef SB_COMMON_MEMBER_FACTS_H
#define SB_COMMON_MEMBER_FACTS_H

#include <linux/types.h>

struct sb_member_facts {
    char comm[16];
    char label[64];
    __u32 uid;
};

#endif
