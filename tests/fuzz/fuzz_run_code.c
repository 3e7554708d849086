/* Any bytes, as the body of POST /run_code. */
#include <assert.h>

#include "common/wire/codec.h"
#include "worker/gateway/run_code/plan.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    struct error err;
    scoped_json json_t *request = codec_decode(ENCODING_JSON, data, size, &err);
    struct run_plan plan;
    if (run_plan_make(&plan, request, "s", &err) == 0) {
        assert(plan.run && plan.has_session == (value_get(plan.run, "session") != NULL));
        assert(json_array_size(plan.reads) == json_array_size(value_get(request, "fetch_files")));
        assert(!plan.compile || (value_get_flag(plan.run, "continues") && !value_get(plan.run, "files")));
    } else {
        assert(err.kind == ERROR_INVALID);
    }
    run_plan_clear(&plan);
    return 0;
}
