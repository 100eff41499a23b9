// libcublas: every product is one kernel of a fixed length, whatever its size.
#include "gpu.h"

namespace {
struct BlasHandle {
    void* stream = nullptr;
};
}  // namespace

extern "C" int cublasCreate_v2(BlasHandle** handle) {
    *handle = new BlasHandle;
    return 0;
}

extern "C" int cublasSetStream_v2(BlasHandle* handle, void* stream) {
    handle->stream = stream;
    return 0;
}

// The arguments after the handle are never read, so they need not be declared.
#define PRODUCT(name)                                                           \
    extern "C" int name(BlasHandle* handle) {                                   \
        model::launch(handle->stream, "modelled_gemm", model::settings().gemm); \
        return 0;                                                               \
    }

PRODUCT(cublasSgemm_v2)
PRODUCT(cublasDgemm_v2)
PRODUCT(cublasSgemmEx)
PRODUCT(cublasGemmEx)
PRODUCT(cublasSgemmStridedBatched)
PRODUCT(cublasDgemmStridedBatched)
PRODUCT(cublasGemmStridedBatchedEx)
PRODUCT(cublasSgemv_v2)
PRODUCT(cublasDgemv_v2)
PRODUCT(cublasSdot_v2)
PRODUCT(cublasDdot_v2)

NO_EFFECT(cublasGetMathMode)
NO_EFFECT(cublasSetMathMode)
NO_EFFECT(cublasGetPointerMode_v2)
NO_EFFECT(cublasSetPointerMode_v2)
NO_EFFECT(cublasSetWorkspace_v2)
