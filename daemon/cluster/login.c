#include "daemon/cluster/login.h"

#include <stdio.h>
#include <string.h>

#include "common/cleanup.h"

#define BYTE_ORDER_MARK "\xef\xbb\xbf"

static int check_text(enum sb_key key, const char *text, struct sb_error *error)
{
    json_auto_t *json = json_string(text ?: "");
    return json ? 0
                : sb_fail(error, -EINVAL, "%s: etcd takes only text in UTF-8",
                          sb_setting_table[key].name);
}

/* If that fails, the last password is tried again. */
static void read_password_again(void *login)
{
    login_read_files(login, &(struct sb_error){""});
}

int login_open(struct login *login, struct etcd **etcd, struct sb_error *error)
{
    char *const *text = login->settings.text;
    int rc = sb_parse_cluster_address(text[SB_SET_CLUSTER] ?: "", &login->address, error);
    if (rc == 0)
        rc = check_text(SB_SET_CLUSTER_USERNAME, text[SB_SET_CLUSTER_USERNAME], error);
    if (rc == 0)
        rc = check_text(SB_SET_CLUSTER_PASSWORD, text[SB_SET_CLUSTER_PASSWORD], error);
    if (rc < 0)
        return rc;
    for (size_t i = 0; i < login->address.endpoint_count; i++)
        login->endpoints[i] = login->address.endpoints[i];
    struct etcd_options options = {.endpoints = login->endpoints,
                                   .endpoint_count = login->address.endpoint_count,
                                   .ca_file = text[SB_SET_CLUSTER_CA_FILE],
                                   .cert_file = text[SB_SET_CLUSTER_CERT_FILE],
                                   .key_file = text[SB_SET_CLUSTER_KEY_FILE],
                                   .user = text[SB_SET_CLUSTER_USERNAME],
                                   .password = text[SB_SET_CLUSTER_PASSWORD] ?: login->password,
                                   .before_login = read_password_again,
                                   .context = login};
    options.uses_tls =
        login->address.is_tls || options.ca_file || options.cert_file || options.key_file;
    return etcd_open(&options, etcd, error);
}

int login_read_files(struct login *login, struct sb_error *error)
{
    static const enum sb_key files[] = {SB_SET_CLUSTER_CA_FILE, SB_SET_CLUSTER_CERT_FILE,
                                        SB_SET_CLUSTER_KEY_FILE, SB_SET_CLUSTER_PASSWORD_FILE};
    char *const *text = login->settings.text;
    for (size_t i = 0; i < SB_LENGTH(files); i++)
        if (text[files[i]] && access(text[files[i]], R_OK) < 0)
            return sb_fail_errno(error, "%s: cannot read %s", sb_setting_table[files[i]].name,
                                 text[files[i]]);
    const char *path = text[SB_SET_CLUSTER_PASSWORD_FILE];
    FILE *file = path ? fopen(path, "re") : NULL;
    if (!file)
        return 0;
    char line[PASSWORD_SIZE] = "";
    bool has_line = fgets(line, sizeof(line), file);
    fclose(file);
    line[strcspn(line, "\r\n")] = '\0';
    const char *password = line + (strncmp(line, BYTE_ORDER_MARK, 3) ? 0 : 3);
    if (!has_line || !*password)
        return sb_fail(error, -EINVAL,
                       "cluster_password_file: %s must have a password on its first line", path);
    int rc = check_text(SB_SET_CLUSTER_PASSWORD_FILE, password, error);
    if (rc == 0)
        snprintf(login->password, sizeof(login->password), "%s", password);
    return rc;
}
