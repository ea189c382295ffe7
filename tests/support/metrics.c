#include "tests/support/metrics.h"

#include "tests/support/tools.h"

char *metrics(void)
{
    return succeeded(SLOTBAG("metrics")).out;
}

double sample_in(const char *text, const char *name, const char *labels)
{
    const char *series =
        format("\nslotbag_%s{daemon=\"user\",pool=\"p\"%s%s} ", name, *labels ? "," : "", labels);
    const char *found = strstr(text, series);
    return found ? strtod(found + strlen(series), NULL) : ABSENT;
}

void promtool_accepts(const char *text)
{
    require_tool("promtool");
    const char *path = sandbox_path("metrics.txt");
    write_file(path, text);
    succeeded(RUN("sh", "-c", "promtool check metrics < \"$0\"", path));
}
