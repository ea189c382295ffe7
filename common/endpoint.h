/* The settings that describe a server: where it is, and the bytes to exchange with it. */
#ifndef SB_COMMON_ENDPOINT_H
#define SB_COMMON_ENDPOINT_H

#include <stdbool.h>
#include <stddef.h>

#include "common/error.h"
#include "common/setting_table.h"

#define SB_PASSWORD_PLACEHOLDER "{password}"

struct sb_endpoint {
    enum sb_protocol protocol; /* if the address implies one. For SB_POSTGRES, libpq has the rest */
    bool is_unix;
    bool is_tls;
    unsigned database; /* of Redis */
    char host[256];    /* or the socket's path */
    char port[6];
};

/* HOST:PORT or [IPV6]:PORT. */
bool sb_parse_host_and_port(const char *text, struct sb_endpoint *endpoint);
/* The text must have been through sb_split_address(). */
int sb_parse_endpoint(const char *text, struct sb_endpoint *endpoint, struct sb_error *error);

struct sb_bytes {
    char data[2048];
    size_t length;
    bool then_any_line; /* it ended with a bare '*', which `data` still has */
};

/* Appends text, with its escapes read and the password put in. */
int sb_parse_bytes(const char *setting, const char *text, const char *password,
                   struct sb_bytes *bytes, struct sb_error *error);

#endif
