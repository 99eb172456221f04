// Allocation, copies and views are the stand-in's own. Any other op is the CPU's, on what its stream can see.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/native/CPUFallback.h>

#include "memory.h"

namespace standin {

using at::IntArrayRef;
using at::Tensor;
using std::optional;

inline const c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);
// The copies that take a kernel's arguments to the CPU and back are part of that kernel, and no syncs.
inline thread_local bool in_kernel = false;

inline Tensor empty(IntArrayRef sizes, optional<at::ScalarType> dtype, optional<at::Layout>,
                    optional<at::Device> device, optional<bool>, optional<at::MemoryFormat> format) {
  c10::DeviceGuard guard(device.value_or(at::Device(kType)));
  return at::detail::empty_generic(sizes, &allocator, kKeys, c10::dtype_or_default(dtype), format);
}

inline Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, optional<at::ScalarType> dtype,
                            optional<at::Layout>, optional<at::Device> device, optional<bool>) {
  c10::DeviceGuard guard(device.value_or(at::Device(kType)));
  return at::detail::empty_strided_generic(sizes, strides, &allocator, kKeys, c10::dtype_or_default(dtype));
}

inline const Tensor& resize_tensor(const Tensor& tensor, IntArrayRef sizes, optional<at::MemoryFormat> = {}) {
  if (tensor.sizes() != sizes) {
    tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    size_t needed = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
    if (needed > tensor.storage().nbytes()) {
      resize_storage(tensor.storage(), needed);
    }
  }
  return tensor;
}

inline Tensor& set_window(Tensor& tensor, at::Storage storage, int64_t offset, IntArrayRef sizes, IntArrayRef strides) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(std::move(storage));
  if (strides.size() == sizes.size()) {
    impl->set_sizes_and_strides(sizes, strides, offset);
  } else {
    impl->set_sizes_contiguous(sizes);
    impl->set_storage_offset(offset);
  }
  return tensor;
}

inline Tensor& set_storage(Tensor& tensor, at::Storage storage) {
  return set_window(tensor, storage, 0, {static_cast<int64_t>(storage.nbytes() / tensor.itemsize())}, {1});
}

inline void copy_to_host(const Tensor& source, const Tensor& target, bool non_blocking) {
  auto stream = current_stream(source.device());
  if (in_kernel) {
    target.copy_(read(source, stream));
    return;
  }
  state.counts["reads"]++;
  if (non_blocking) {
    state.on_finish.emplace_back(enqueue(stream),
                                 [target, contents = read(source, stream)] { target.copy_(contents); });
  } else {
    wait_on_host(state.queued[stream], "syncs");
    target.copy_(read(source, stream));
  }
}

// As in CUDA, a copy between two devices is ordered with the current streams of both.
inline void copy_to_device(const Tensor& source, const Tensor& target, bool non_blocking) {
  auto stream = current_stream(target.device());
  auto origin = source.is_cpu() ? stream : current_stream(source.device());
  advance(state.queued[stream], state.queued[origin]);
  write(target, enqueue(stream),
        [contents = source.is_cpu() ? source.clone() : read(source, origin)] { return contents; });
  advance(state.queued[origin], state.queued[stream]);
  if (!in_kernel) {
    state.counts["kernels"]++;
    if (source.is_cpu() && !non_blocking) {
      wait_on_host(state.queued[stream], "syncs");
    }
  }
}

inline Tensor copy_from(const Tensor& source, const Tensor& target, bool non_blocking) {
  Inside inside;
  (target.is_cpu() ? copy_to_host : copy_to_device)(source, target, non_blocking);
  return target;
}

inline Tensor copy_and_resize(const Tensor& source, const Tensor& target) {
  return copy_from(source, target.is_cpu() ? target.resize_(source.sizes()) : resize_tensor(target, source.sizes()),
                   false);
}

inline at::Scalar item(const Tensor& tensor) {
  Inside inside;
  return copy_from(tensor, at::empty(tensor.sizes(), tensor.scalar_type()), false).item();
}

inline void record_stream(Tensor&, c10::Stream) {}

inline void check_one_device(c10::ArrayRef<c10::IValue> arguments) {
  optional<at::Device> device;
  for (const auto& argument : arguments) {
    if (argument.isTensor() && argument.toTensor().defined() && !argument.toTensor().is_cpu()) {
      auto other = argument.toTensor().device();
      TORCH_CHECK(device.value_or(other) == other, "Expected all tensors to be on the same device");
      device = other;
    }
  }
}

inline void run_on_cpu(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  Inside inside;
  check_one_device(torch::jit::last(*stack, op.schema().arguments().size()));
  state.counts["kernels"]++;
  auto restore = c10::make_scope_exit([before = std::exchange(in_kernel, true)] { in_kernel = before; });
  at::native::cpu_fallback(op, stack);
}

}  // namespace standin
