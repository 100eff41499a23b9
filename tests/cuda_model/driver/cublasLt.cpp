// libcublasLt, which torch uses for a product with a bias. As in cuBLAS, it is one kernel of a fixed length.
#include "gpu.h"

using Unread = const void*;

extern "C" int cublasLtMatmul(Unread handle, Unread description, Unread alpha, Unread a, Unread a_layout, Unread b,
                              Unread b_layout, Unread beta, Unread c, Unread c_layout, Unread d, Unread d_layout,
                              Unread algorithm, Unread workspace, size_t workspace_bytes, void* stream) {
    model::launch(stream, "modelled_gemm", model::settings().gemm);
    return 0;
}

extern "C" int cublasLtMatmulAlgoGetHeuristic(Unread handle, Unread description, Unread a_layout, Unread b_layout,
                                              Unread c_layout, Unread d_layout, Unread preference, int wanted,
                                              Unread results, int* found) {
    *found = 1;
    return 0;
}

NO_EFFECT(cublasLtMatmulDescCreate)
NO_EFFECT(cublasLtMatmulDescDestroy)
NO_EFFECT(cublasLtMatmulDescSetAttribute)
NO_EFFECT(cublasLtMatmulPreferenceCreate)
NO_EFFECT(cublasLtMatmulPreferenceDestroy)
NO_EFFECT(cublasLtMatmulPreferenceSetAttribute)
NO_EFFECT(cublasLtMatrixLayoutCreate)
NO_EFFECT(cublasLtMatrixLayoutDestroy)
NO_EFFECT(cublasLtMatrixLayoutSetAttribute)
