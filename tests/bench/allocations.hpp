// Counts what the program allocates. It replaces operator new, so only one file may include it.
#pragma once

#include <malloc.h>

#include <algorithm>
#include <cstdlib>
#include <new>

namespace madtun {

struct Allocations {
  size_t count = 0;
  ptrdiff_t bytes = 0;
  ptrdiff_t peak_bytes = 0;
};
inline Allocations allocations;

}  // namespace madtun

// NOLINTBEGIN(misc-definitions-in-headers): a replacement cannot be inline.
[[gnu::noinline]] void* operator new(size_t size) {
  void* const memory = std::malloc(size);
  if (memory == nullptr) throw std::bad_alloc();
  auto& [count, bytes, peak_bytes] = madtun::allocations;
  ++count;
  peak_bytes = std::max(peak_bytes, bytes += static_cast<ptrdiff_t>(malloc_usable_size(memory)));
  return memory;
}

[[gnu::noinline]] void operator delete(void* memory) noexcept {
  madtun::allocations.bytes -= static_cast<ptrdiff_t>(malloc_usable_size(memory));
  std::free(memory);
}

void operator delete(void* memory, size_t /*size*/) noexcept { operator delete(memory); }
// NOLINTEND(misc-definitions-in-headers)
