#include "common/environment.h"

#include <stdio.h>
#include <string.h>
#include <sys/auxv.h>

#include "common/cleanup.h"
#include "common/endpoint.h"
#include "common/proc.h"
#include "common/text.h"

/* What libpq, OpenSSL, Kerberos and libc read. An application's own secrets stay with it. */
static bool is_for_connector(const char *variable)
{
    static const char *const prefixes[] = {
        "PG",   "HOME=", "SSL_",         "OPENSSL_",     "KRB5",         "LDAP",   "LD_",
        "LANG", "LC_",   "RES_OPTIONS=", "LOCALDOMAIN=", "HOSTALIASES=", "SLOTBAG"};
    for (size_t i = 0; i < SB_LENGTH(prefixes); i++)
        if (!strncmp(variable, prefixes[i], strlen(prefixes[i])))
            return true;
    return false;
}

static int capture(struct sb_environment *environment, const char *directory, bool for_connector,
                   struct sb_error *error)
{
    /* A set-user-ID program's environment was chosen by somebody with fewer rights. */
    bool trusted = !getauxval(AT_SECURE);
    SB_AUTO_FREE char *here = directory || !trusted ? NULL : getcwd(NULL, 0);
    char *bytes = NULL;
    size_t length = 0;
    FILE *out = open_memstream(&bytes, &length);
    if (!out)
        return sb_fail_errno(error, "cannot copy the environment");
    directory = here ? here : directory;
    fprintf(out, "%s%c%o%c", directory ? directory : "", '\0', trusted ? sb_proc_umask() : 077,
            '\0');
    for (char **variable = environ; trusted && variable && *variable; variable++)
        if (!for_connector || is_for_connector(*variable))
            fwrite(*variable, strlen(*variable) + 1, 1, out);
    int rc = fclose(out) == 0 ? 0 : sb_fail_errno(error, "cannot copy the environment");
    if (rc == 0 && length > SB_ENVIRONMENT_SIZE)
        rc = sb_fail(error, -E2BIG,
                     "the environment takes %s, and a pool's commands can keep at most %s; unset "
                     "its largest variables",
                     sb_size_text(length).text, sb_size_text(SB_ENVIRONMENT_SIZE).text);
    if (rc < 0)
        free(bytes);
    else
        *environment = (struct sb_environment){bytes, (uint32_t)length};
    return rc;
}

int sb_environment_capture(struct sb_environment *environment, const char *directory,
                           struct sb_error *error)
{
    return capture(environment, directory, false, error);
}

int sb_environment_capture_for(const struct sb_settings *settings,
                               struct sb_environment *environment, struct sb_error *error)
{
    return sb_settings_have_commands(settings)
               ? capture(environment, NULL, settings->text[SB_SET_CONNECT], error)
               : 0;
}

char *sb_environment_get(const struct sb_environment *environment, const char *name)
{
    size_t length = strlen(name);
    for (size_t at = 0; at < environment->length; at += strlen(environment->bytes + at) + 1) {
        char *variable = environment->bytes + at;
        if (!strncmp(variable, name, length) && variable[length] == '=')
            return variable + length + 1;
    }
    return NULL;
}

const char *sb_environment_libpq_difference(const struct sb_environment *a,
                                            const struct sb_environment *b)
{
    // clang-format off
    static const char *const names[] = {
        "PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGTARGETSESSIONATTRS",
        "PGSERVICE", "PGSERVICEFILE", "PGSYSCONFDIR",
        "PGUSER", "PGPASSFILE", "PGOPTIONS", "PGREQUIREAUTH", "PGREQUIREPEER", "PGCHANNELBINDING",
        "PGSSLMODE", "PGREQUIRESSL", "PGSSLNEGOTIATION", "PGSSLCOMPRESSION", "PGSSLSNI",
        "PGSSLCERT", "PGSSLKEY", "PGSSLCERTMODE", "PGSSLROOTCERT", "PGSSLCRL", "PGSSLCRLDIR",
        "PGSSLMINPROTOCOLVERSION", "PGSSLMAXPROTOCOLVERSION",
        "PGGSSENCMODE", "PGGSSLIB", "PGGSSDELEGATION", "PGKRBSRVNAME"};
    // clang-format on
    for (size_t i = 0; i < SB_LENGTH(names); i++) {
        const char *in_a = sb_environment_get(a, names[i]);
        const char *in_b = sb_environment_get(b, names[i]);
        if (strcmp(in_a ? in_a : "", in_b ? in_b : "") != 0)
            return names[i];
    }
    return NULL;
}

bool sb_setting_has_command(const struct sb_settings *settings, enum sb_key key)
{
    if (!settings->text[key] || key != SB_SET_CONNECT)
        return settings->text[key] && sb_setting_table[key].form == SB_FORM_COMMAND;
    struct sb_endpoint server;
    sb_parse_endpoint(settings->text[key], &server, &(struct sb_error){""});
    return server.is_tls || server.protocol == SB_POSTGRES;
}

bool sb_settings_have_commands(const struct sb_settings *settings)
{
    for (int key = 0; key < SB_KEY_COUNT; key++)
        if (sb_setting_has_command(settings, (enum sb_key)key))
            return true;
    return false;
}
