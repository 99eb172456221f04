// Device memory. A write is only queued; a reader sees those that are finished or that its stream has waited for.
#pragma once

#include <ATen/ATen.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "streams.h"

namespace standin {

// What memory holds before it is written: NaN in every float type.
constexpr int kPoison = 0xff;

// Where a tensor lies in its storage.
struct Window {
  at::ScalarType dtype;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
  int64_t offset;
  bool conj;
  bool neg;

  explicit Window(const at::Tensor& tensor)
      : dtype(tensor.scalar_type()),
        sizes(tensor.sizes().vec()),
        strides(tensor.strides().vec()),
        offset(tensor.storage_offset()),
        conj(tensor.is_conj()),
        neg(tensor.is_neg()) {}

  at::Tensor on(const at::Tensor& bytes) const {
    auto view = at::empty({0}, dtype).set_(bytes.storage(), offset, sizes, strides);
    view._set_conj(conj);
    view._set_neg(neg);
    return view;
  }
};

// Returns what a write writes, as a CPU tensor. For a collective it has to wait for the other ranks.
using Contents = std::function<at::Tensor()>;

struct Write {
  Stamp stamp;
  Window window;
  Contents contents;

  void apply(const at::Tensor& bytes) const {
    window.on(bytes).copy_(contents());
  }
};

struct Allocation {
  at::Tensor bytes;
  std::deque<Write> queued;

  static Allocation& of(const c10::Storage& storage) {
    return *static_cast<Allocation*>(storage.data_ptr().get_context());
  }

  // The bytes as they are for a stream with this clock.
  at::Tensor seen_from(const Clock& clock) {
    while (!queued.empty() && queued.front().stamp.within(state.finished)) {
      queued.front().apply(bytes);
      queued.pop_front();
    }
    auto seen = bytes.clone();
    for (const auto& write : queued) {
      if (write.stamp.within(clock) || write.stamp.within(state.finished)) {
        write.apply(seen);
      }
    }
    return seen;
  }
};

inline at::Tensor read(const at::Tensor& tensor, StreamKey stream) {
  if (tensor.numel() == 0) {
    return at::empty(tensor.sizes(), tensor.scalar_type());
  }
  TORCH_CHECK(tensor.storage().nbytes() > 0, "an illegal memory access was encountered");
  return Window(tensor).on(Allocation::of(tensor.storage()).seen_from(state.queued[stream]));
}

// A stream that is capturing a graph runs nothing.
inline void write(const at::Tensor& tensor, Stamp stamp, Contents contents) {
  if (tensor.numel() > 0 && !state.capturing.count(stamp.stream)) {
    Allocation::of(tensor.storage()).queued.push_back({stamp, Window(tensor), std::move(contents)});
  }
}

struct Allocator : c10::Allocator {
  c10::DataPtr allocate(size_t size) override {
    Inside inside;
    auto* allocation = new Allocation{at::full({static_cast<int64_t>(size)}, kPoison, at::kByte), {}};
    auto release = [](void* context) { delete static_cast<Allocation*>(context); };
    return {allocation->bytes.data_ptr(), allocation, release, c10::Device(kType, current_device)};
  }
  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK(false, "the stand-in copies only tensors");
  }
};

inline Allocator allocator;

inline void resize_storage(const c10::Storage& storage, size_t size) {
  Inside inside;
  c10::DeviceGuard device(storage.device());
  auto fresh = allocator.allocate(size);
  auto kept = static_cast<int64_t>(std::min(size, storage.nbytes()));
  if (kept > 0) {
    auto seen = Allocation::of(storage).seen_from(state.queued[current_stream(storage.device())]);
    static_cast<Allocation*>(fresh.get_context())->bytes.narrow(0, 0, kept).copy_(seen.narrow(0, 0, kept));
  }
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(size);
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override {
    return true;
  }
  bool isAvailable() const override {
    return true;
  }
  bool hasPrimaryContext(c10::DeviceIndex) const override {
    return true;
  }
  bool isPinnedPtr(const void*) const override {
    return false;
  }
  c10::Allocator* getPinnedMemoryAllocator() const override {
    return c10::GetAllocator(at::kCPU);
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t size) const override {
    resize_storage(storage, size);
  }
};

}  // namespace standin
