// Integers in network byte order, at any alignment.
#pragma once

#include <array>
#include <bit>
#include <concepts>
#include <cstdint>
#include <span>
#include <type_traits>

namespace madtun {

template <std::unsigned_integral T>
class [[gnu::packed]] BigEndian {
 public:
  constexpr BigEndian() = default;
  constexpr BigEndian(T value) : stored_(convert_byte_order(value)) {}
  constexpr operator T() const { return convert_byte_order(stored_); }

 private:
  static constexpr T convert_byte_order(T value) {
    return std::endian::native == std::endian::big ? value : std::byteswap(value);
  }

  T stored_ = 0;  // Not an array of bytes, which the compiler would move one by one.
};

using Be16 = BigEndian<uint16_t>;
using Be32 = BigEndian<uint32_t>;
using Be64 = BigEndian<uint64_t>;

template <size_t N>
using Octets = std::array<uint8_t, N>;
using Bytes = std::span<const uint8_t>;

// A structure with no padding and no invalid bit pattern, which can be laid over any bytes.
template <class T>
concept WireFormat = alignof(T) == 1 && std::is_trivially_copyable_v<T> &&
                     std::has_unique_object_representations_v<T>;

template <WireFormat T>
Bytes to_bytes(const T& value) {
  return {reinterpret_cast<const uint8_t*>(&value), sizeof value};
}

// The only accessor for untrusted bytes of unknown length. Returns null if `bytes` is too short.
template <WireFormat T>
const T* view_as(Bytes bytes) {
  return bytes.size() >= sizeof(T) ? reinterpret_cast<const T*>(bytes.data()) : nullptr;
}

}  // namespace madtun
