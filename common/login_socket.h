/*
 * The login socket, by which a member's libpq learns of a connection that was logged in elsewhere.
 * The holder of a slot connects with host=RUN_DIR port=1 options='POOL SLOT SERIAL', and is told
 * what the server said at the login. It then puts the slot's descriptor under libpq's. libpq sends
 * cancel requests to the same address, and the daemon passes them on.
 */
#ifndef SB_COMMON_LOGIN_SOCKET_H
#define SB_COMMON_LOGIN_SOCKET_H

/* It is only part of a file's name. With no server's number, it cannot replace a server's socket.
 */
#define SB_LOGIN_SOCKET_PORT "1"
#define SB_LOGIN_SOCKET_FILE ".s.PGSQL." SB_LOGIN_SOCKET_PORT

#endif
