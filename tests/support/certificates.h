/* Certificates for the test's own servers, made by openssl(1) in its sandbox. */
#ifndef TEST_CERTIFICATES_H
#define TEST_CERTIFICATES_H

#include "tests/support/process.h"

/* Two paths. */
struct certificate {
    const char *file;
    const char *key;
};

/* For this host or user name. Without an issuer it is a CA's. */
struct certificate make_certificate(const char *name, const struct certificate *issuer);

#endif
