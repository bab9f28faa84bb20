// A management datagram and the headers that all classes share.
#pragma once

#include <infiniband/umad_sa.h>
#include <infiniband/umad_sm.h>
#include <infiniband/umad_types.h>

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "mad/ids.hpp"

namespace madtun {

inline constexpr size_t kMadSize = 256;

enum class Status : uint16_t {
  ok = UMAD_STATUS_SUCCESS,
  busy = UMAD_STATUS_BUSY,
  bad_version = UMAD_STATUS_BAD_VERSION,
  unsupported = UMAD_STATUS_ATTR_NOT_SUPPORTED,
  bad_value = UMAD_STATUS_INVALID_ATTR_VALUE,
  sa_no_resources = 0x0100,
  sa_invalid = 0x0200,
  sa_no_records = 0x0300,
  sa_too_many_records = 0x0400,
  sa_invalid_gid = 0x0500,
  sa_denied = 0x0700,
};

constexpr bool is_smp_class(uint8_t mgmt_class) {
  return mgmt_class == UMAD_CLASS_SUBN_LID_ROUTED || mgmt_class == UMAD_CLASS_SUBN_DIRECTED_ROUTE;
}

constexpr bool has_oui(uint8_t mgmt_class) {
  return mgmt_class >= UMAD_CLASS_VENDOR_RANGE2_START && mgmt_class <= UMAD_CLASS_VENDOR_RANGE2_END;
}

// The bytes that each segment of a long message repeats. Zero for a class without RMPP.
constexpr size_t get_rmpp_header_size(uint8_t mgmt_class) {
  switch (mgmt_class) {
    case UMAD_CLASS_SUBN_ADM:
      return kMadSize - UMAD_LEN_SA_DATA;
    case UMAD_CLASS_DEVICE_MGMT:
    case UMAD_CLASS_DEVICE_ADM:
    case UMAD_CLASS_BIS:
      return kMadSize - UMAD_LEN_DM_DATA;
    default:
      return has_oui(mgmt_class) ? kMadSize - UMAD_LEN_VENDOR_DATA : 0;
  }
}

struct MadHeader {
  uint8_t base_version;
  uint8_t mgmt_class;
  uint8_t class_version;
  uint8_t method;
  Be16 status;
  Be16 class_specific;
  Tid tid;
  Be16 attr_id;
  Be16 resv;
  Be32 attr_mod;

  bool is_response() const {
    return (method & UMAD_METHOD_RESP_MASK) != 0 || method == UMAD_METHOD_TRAP_REPRESS ||
           (mgmt_class == UMAD_CLASS_BM && (attr_mod & 1) != 0);
  }
  bool expects_response() const {
    return !is_response() && (method != UMAD_METHOD_SEND || mgmt_class == UMAD_CLASS_BM);
  }
  // Without the direction bit that a directed-route SMP keeps in the same field.
  Status get_status_code() const {
    const bool directed = mgmt_class == UMAD_CLASS_SUBN_DIRECTED_ROUTE;
    return static_cast<Status>(directed ? status & ~UMAD_SMP_DIRECTION : +status);
  }
};
static_assert(sizeof(MadHeader) == sizeof(umad_hdr));

struct RmppMad {
  static constexpr uint8_t kData = 1;
  static constexpr uint8_t kActive = UMAD_RMPP_FLAG_ACTIVE, kFirst = 2, kLast = 4;

  MadHeader header;
  uint8_t rmpp_version;
  uint8_t rmpp_type;
  uint8_t rmpp_rtime_flags;
  uint8_t rmpp_status;
  Be32 seg_num;
  Be32 paylen_newwin;
};

struct VendorMad {
  RmppMad rmpp;
  Be32 reserved_and_oui;
  Octets<UMAD_LEN_VENDOR_DATA> data;
};
static_assert(sizeof(VendorMad) == kMadSize);

// A complete message, which RMPP may make shorter or longer than a datagram. At least 256 bytes are
// always readable, and are zero beyond size(), so view() is bounds-checked at compile time. Only a
// message longer than 256 bytes allocates.
class Mad {
 public:
  Mad() : inline_buffer_{} {}
  explicit Mad(Bytes bytes) { assign(bytes); }
  // The move empties other.long_, so other.size_ is reset to match.
  Mad(Mad&& other) noexcept { *this = std::move(other); }
  Mad& operator=(Mad&& other) noexcept {
    inline_buffer_ = other.inline_buffer_;
    heap_buffer_ = std::exchange(other.heap_buffer_, {});
    size_ = std::exchange(other.size_, kMadSize);
    other.update_data_pointer();
    update_data_pointer();
    return *this;
  }
  Mad(const Mad& other) { assign(other); }
  Mad& operator=(const Mad& other) {
    if (this != &other) assign(other);
    return *this;
  }
  ~Mad() = default;
  static Mad make_request(uint8_t mgmt_class, uint8_t class_version, uint8_t method,
                          uint16_t attribute);

  void assign(Bytes bytes) {
    if (bytes.size() != kMadSize || !heap_buffer_.empty()) return assign_slow(bytes);
    std::memcpy(inline_buffer_.data(), bytes.data(), size_ = kMadSize);
  }
  void append(Bytes bytes) {
    const size_t end = size_;
    resize(end + bytes.size());
    std::ranges::copy(bytes, data_ + end);
  }
  void resize(size_t size) {
    if (size < size_ || size > kMadSize) return resize_slow(size);
    size_ = size;
  }
  void reserve(size_t size) {
    if (size > kMadSize) heap_buffer_.reserve(size);
    update_data_pointer();
  }

  size_t size() const { return size_; }
  size_t get_heap_size() const { return heap_buffer_.capacity(); }
  Bytes bytes() const { return {data_, size_}; }
  std::span<uint8_t> writable_bytes() { return {data_, size_}; }

  template <WireFormat T>
  T& view()
    requires(sizeof(T) <= kMadSize)
  {
    return *reinterpret_cast<T*>(data_);
  }
  template <WireFormat T>
  const T& view() const
    requires(sizeof(T) <= kMadSize)
  {
    return *reinterpret_cast<const T*>(data_);
  }
  MadHeader& header() { return view<MadHeader>(); }
  const MadHeader& header() const { return view<MadHeader>(); }

  // Zero for a class that has none.
  uint32_t get_oui() const {
    return has_oui(header().mgmt_class) ? view<VendorMad>().reserved_and_oui & 0xffffff : 0;
  }
  bool is_rmpp() const {
    return (view<RmppMad>().rmpp_rtime_flags & RmppMad::kActive) != 0 &&
           get_rmpp_header_size(header().mgmt_class) != 0;
  }
  // Writes the RMPP header that a receiver finds on a reassembled message of this size.
  void write_rmpp_header();

  // Converts a request to its response in place, with the same data. A table response is empty.
  void convert_to_response(Status status);

 private:
  void assign_slow(Bytes bytes);
  void resize_slow(size_t size);
  void assign(const Mad& other) {
    if (other.size_ > kMadSize || size_ > kMadSize) return assign_slow(other.bytes());
    inline_buffer_ = other.inline_buffer_;
    size_ = other.size_;
  }
  void update_data_pointer() {
    data_ = heap_buffer_.empty() ? inline_buffer_.data() : heap_buffer_.data();
  }

  Octets<kMadSize> inline_buffer_;
  std::vector<uint8_t> heap_buffer_;
  size_t size_ = kMadSize;
  uint8_t* data_ = inline_buffer_.data();  // Cached, since every header access reads it.
};

}  // namespace madtun
