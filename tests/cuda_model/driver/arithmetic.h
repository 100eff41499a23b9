// The only kernels that compute: the int64 sum, offset and comparison with which torch.distributed sizes the Python
// objects that it sends. Each is known by its mangled name, and its arguments are laid out as in torch 2.14.
#pragma once

#include <array>
#include <functional>
#include <numeric>
#include <string_view>

#include "settings.h"

namespace model {

using Arithmetic = std::function<void()>;

template <typename Argument>
Argument argument(void** arguments, int index) {
    return *static_cast<Argument*>(arguments[index]);
}

// reduce_kernel(ReduceOp), of ATen/native/cuda/Reduce.cuh.
inline Arithmetic sum_of_all(void** arguments) {
    struct ReduceOp {
        int64_t functor, identity;
        int element_bytes, inputs, outputs, rest_of_configuration[13];
        uint32_t input_dimensions, input_sizes[25][3], input_strides[25];
        uint32_t output_dimensions, output_sizes[25][3], output_strides[25][2];
        const int64_t* source;
        int64_t* destination;
    };
    const auto op = argument<ReduceOp>(arguments, 0);
    const bool contiguous = op.inputs == 1 || (op.input_dimensions == 1 && op.input_strides[0] == sizeof(int64_t));
    if (op.outputs != 1 || !contiguous || op.inputs * sizeof(int64_t) > kLargestMoved) return nullptr;
    return [op] { *op.destination = std::accumulate(op.source, op.source + op.inputs, int64_t{0}); };
}

// The elementwise kernels take a count, a functor, and the addresses of the output and the inputs.
inline Arithmetic plus_number(void** arguments) {
    const auto [number, factor] = argument<std::pair<int64_t, int64_t>>(arguments, 1);
    const auto data = argument<std::array<int64_t*, 2>>(arguments, 2);
    return [data, added = number * factor] { *data[0] = *data[1] + added; };
}

inline Arithmetic comparison(void** arguments) {
    enum Order { kAtLeast, kAbove, kAtMost, kBelow };
    const auto order = argument<Order>(arguments, 1);
    const auto data = argument<std::array<int64_t*, 3>>(arguments, 2);
    return [order, data] {
        const int64_t left = *data[1], right = *data[2];
        const bool results[] = {left >= right, left > right, left <= right, left < right};
        *reinterpret_cast<bool*>(data[0]) = results[order];
    };
}

// What this launch computes, which is nearly always nothing.
inline Arithmetic arithmetic_of(std::string_view name, void** arguments) {
    const auto has = [name](std::string_view part) { return name.find(part) != name.npos; };
    if (has("13reduce_kernel") && has("11sum_functorIlllE")) return sum_of_all(arguments);
    const bool plain_elementwise = has("vectorized_elementwise_kernel") || has("LoadWithoutCast");
    if (!plain_elementwise || has("compare_scalar_kernel")) return nullptr;
    if (has("CUDAFunctorOnSelf_addIlE") && argument<int>(arguments, 0) == 1) return plus_number(arguments);
    if (has("14CompareFunctorIlE") && argument<int>(arguments, 0) == 1) return comparison(arguments);
    return nullptr;
}

}  // namespace model
