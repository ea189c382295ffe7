#include "tests/support/certificates.h"

struct certificate make_certificate(const char *name, const struct certificate *issuer)
{
    struct certificate made = {sandbox_path(format("%s.crt", name)),
                               sandbox_path(format("%s.key", name))};
    struct result result =
        RUN("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256",
            "-nodes", "-subj", format("/CN=%s", name), "-out", made.file, "-keyout", made.key,
            issuer ? "-CA" : NULL, issuer ? issuer->file : NULL, "-CAkey",
            issuer ? issuer->key : NULL, "-addext", format("subjectAltName=DNS:%s", name));
    if (result.status == 127)
        lacking("openssl");
    succeeded(result);
    return made;
}
