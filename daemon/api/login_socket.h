/*
 * The daemon's end of the login socket, which common/login_socket.h describes.
 *
 * A member never learns the server's cancel key, and ours works only while its process holds the
 * slot. Nothing says when a cancel has taken effect, so a connection for which one was passed on
 * is not lent again.
 */
#ifndef SB_API_LOGIN_SOCKET_H
#define SB_API_LOGIN_SOCKET_H

#include "common/error.h"

int login_socket_open(struct sb_error *error);
void login_socket_close(void);

#endif
