// Fabric identifiers, each a distinct type. All are wire formats, and zero means "none".
#pragma once

#include <compare>
#include <cstddef>

#include "mad/big_endian.hpp"

namespace madtun {

template <class T, class Tag>
class Id {
 public:
  constexpr Id() = default;
  constexpr explicit Id(T value) : value_(value) {}

  constexpr T value() const { return value_; }
  constexpr explicit operator bool() const { return value() != 0; }
  constexpr bool operator==(Id other) const { return value() == other.value(); }
  constexpr auto operator<=>(Id other) const { return value() <=> other.value(); }

 private:
  BigEndian<T> value_;
};

using Lid = Id<uint16_t, struct LidTag>;
using Guid = Id<uint64_t, struct GuidTag>;
using Tid = Id<uint64_t, struct TidTag>;
using Partition = Id<uint16_t, struct PartitionTag>;
using Vlan = Id<uint16_t, struct VlanTag>;

using VirtualPkeyIndex = Id<uint16_t, struct VirtualPkeyTag>;
using PhysicalPkeyIndex = Id<uint16_t, struct PhysicalPkeyTag>;
using VirtualGidIndex = Id<uint8_t, struct VirtualGidTag>;
using PhysicalGidIndex = Id<uint8_t, struct PhysicalGidTag>;

inline constexpr Lid kPermissiveLid{0xffff};
inline constexpr Guid kSaWellKnownGuid{0x0200'0000'0000'0002};
inline constexpr Partition kDefaultPartition{0x7fff};
inline constexpr uint64_t kDefaultSubnetPrefix = 0xfe80'0000'0000'0000;

constexpr bool is_unicast(Lid lid) { return lid && lid.value() < 0xc000; }

// Returns the 32 bits of a TID that the sender chooses. The kernel overwrites the upper 32.
constexpr uint32_t get_low_half(Tid tid) { return static_cast<uint32_t>(tid.value()); }

// A partition number and the membership bit (full or limited).
class Pkey {
 public:
  constexpr Pkey() = default;
  constexpr explicit Pkey(uint16_t value) : value_(value) {}
  static constexpr Pkey full(Partition partition) { return Pkey(partition.value() | kFullBit); }
  static constexpr Pkey limited(Partition partition) { return Pkey(partition.value()); }

  constexpr uint16_t value() const { return value_; }
  constexpr Partition partition() const { return Partition(value() & ~kFullBit); }
  constexpr bool is_full() const { return (value() & kFullBit) != 0; }
  constexpr explicit operator bool() const { return static_cast<bool>(partition()); }
  constexpr bool operator==(Pkey other) const { return value() == other.value(); }

  // Two limited members cannot communicate.
  constexpr bool can_communicate_with(Pkey other) const {
    return *this && partition() == other.partition() && (is_full() || other.is_full());
  }

 private:
  static constexpr uint16_t kFullBit = 0x8000;
  Be16 value_;
};

// On InfiniBand a subnet prefix and a GUID; on RoCE an IPv6 or IPv4-mapped address.
struct Gid {
  Id<uint64_t, struct PrefixTag> prefix;
  Guid guid;

  static constexpr Gid make(uint64_t subnet_prefix, Guid guid) {
    return {decltype(prefix)(subnet_prefix), guid};
  }
  constexpr bool is_multicast() const { return prefix.value() >> 56 == 0xff; }
  constexpr explicit operator bool() const { return prefix || guid; }
  constexpr auto operator<=>(const Gid&) const = default;
};

// For unordered containers keyed by any of the above.
struct IdHash {
  template <class T, class Tag>
  size_t operator()(Id<T, Tag> id) const noexcept {
    return id.value();
  }
  size_t operator()(const Gid& gid) const noexcept {
    return gid.prefix.value() * 0x9e37'79b9'7f4a'7c15 + gid.guid.value();
  }
};

// For hash tables that use the low bits. A secret seed prevents chosen collisions.
class ScatterHash {
 public:
  ScatterHash() : ScatterHash(0) {}
  explicit ScatterHash(uint64_t seed) : multiplier_((seed ^ 0x9e37'79b9'7f4a'7c15) | 1) {}
  size_t operator()(uint64_t key) const noexcept { return std::byteswap(key * multiplier_); }
  size_t operator()(const Gid& gid) const noexcept { return (*this)(IdHash()(gid)); }

 private:
  uint64_t multiplier_;
};

}  // namespace madtun
