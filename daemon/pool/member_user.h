/* The numbers by which a pool's segment tells its members' users apart (shm/users.h). */
#ifndef SB_POOL_MEMBER_USER_H
#define SB_POOL_MEMBER_USER_H

#include "daemon/pool/member.h"

/* For a member that has been admitted, and cannot borrow yet. */
int member_publish_user(const struct member *member, struct sb_error *error);

#endif
