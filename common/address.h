/*
 * Taking the login out of the value of `connect`, so that what is left may be shown anywhere.
 * A libpq string is read only as far as that needs; libpq judges the rest when it dials.
 */
#ifndef SB_COMMON_ADDRESS_H
#define SB_COMMON_ADDRESS_H

#include "common/error.h"
#include "common/setting_table.h"

/* Which server's form the address has: a URI of Redis or PostgreSQL, or libpq's key=value. */
enum sb_protocol sb_address_protocol(const char *text);

/* Start from zeroes. What the address does not have stays NULL. */
struct sb_address {
    char *rest;
    char *username; /* only of Redis: libpq reads its own */
    char *password;
    char *key_password;
};

/* No error quotes the text, since a malformed address may have its password anywhere. */
int sb_split_address(const char *text, struct sb_address *address, struct sb_error *error);
void sb_address_free(struct sb_address *address);

#define SB_MISPLACED_PASSWORD                                                                      \
    "a password belongs in password_file or password, not in this kind of address"

/*
 * Refuses a socket's path that looks like redis-py's URL with a password. It is not part of
 * parsing, because 0.1.0 took any path, and its pools must open.
 */
int sb_check_new_address(const char *text, struct sb_error *error);

#endif
