// libcudnn is not modelled. It only gives the version that torch checks: turn it off to run a convolution.
#include <cstddef>

extern "C" size_t cudnnGetVersion() { return 92400; }
extern "C" size_t cudnnGetCudartVersion() { return 13000; }
