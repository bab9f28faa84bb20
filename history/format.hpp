// The layout of the history file, in which the service records every MAD and state change.
//
// The file is a header and an array of blocks. A block holds consecutive records of one stream, and
// a stream is one kind of record of one VF instance, or of one port. Integers that are not
// identifiers are in host byte order, since the file never leaves the host.
//
// There is one writer, which never waits for a reader. Every record has a sequence number that
// increases across all streams and restarts, and that is stored last. A record is valid only if
// that number is at least its block's `first_sequence`, so reusing a block invalidates its records
// with one store. A reader copies a record and then checks that `first_sequence` is unchanged. A
// record or a label that a kill has left incomplete is invalid by the same rules.
//
// Any change to these structures or enumerations needs a new kHistoryVersion.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

#include "mad/cm.hpp"
#include "policy/reason.hpp"

namespace madtun {

inline constexpr uint32_t kHistoryVersion = 1;

inline std::string get_history_path(const std::string& runtime_dir) {
  return runtime_dir + "/history";
}

// Truncated to kSize bytes, or padded with NUL.
template <size_t kSize>
struct FixedText {
  FixedText() = default;
  FixedText(std::string_view text) { text.copy(characters.data(), kSize); }
  std::string_view get_text() const {
    return {characters.begin(), std::ranges::find(characters, '\0')};
  }
  auto operator<=>(const FixedText&) const = default;

  std::array<char, kSize> characters{};
};

// 32-bit FNV-1a.
constexpr uint32_t hash_name(std::string_view name) {
  uint32_t hash = 0x811c'9dc5;
  for (const char character : name) hash = (hash ^ static_cast<uint8_t>(character)) * 0x0100'0193;
  return hash;
}

// The stored value of each Reason. It derives from the name, because a release that adds a reason
// renumbers the enumeration.
inline constexpr uint16_t kReasonCodes[] = {
    0,
#define REASON(name, meaning, remedy) static_cast<uint16_t>(hash_name(#name)),
#include "policy/reasons.def"
#undef REASON
};
static_assert(std::ranges::all_of(kReasonCodes, [](uint16_t code) {
  return std::ranges::count(kReasonCodes, code) == 1;
}));

// Indexed by HistoryRecord::verdict.
inline constexpr std::string_view kVerdictNames[] = {"forward", "merge", "answer", "consume",
                                                     "refuse",  "drop",  "queue"};

// Separate streams, so that forwarded MADs do not evict drops, and neither evicts state changes.
enum class StreamKind : uint8_t { mads, drops, events };

struct StreamLabel {
  uint64_t instance = 0;  // VfPolicy::instance. This is zero, and `vf` is empty, for a port.
  FixedText<64> vf, port;
  StreamKind kind{};
  Octets<7> reserved{};

  auto operator<=>(const StreamLabel&) const = default;
};

enum class RecordKind : uint8_t {
  mad,
  state_change,
  connection_end,
  // The remaining kinds are sent to a client, and are never in the file.
  overrun,   // A live trace has missed LostRecords::count records.
  eviction,  // The history no longer has that many. The count is zero if it is not disclosed.
  end,       // The last entry. Its payload is the JSON of an error, or empty.
};

struct LostRecords {
  uint64_t count;
};

struct StateChange {
  FixedText<8> subject;  // "port", "sm" or "vf".
  FixedText<32> cause;   // The name of a fault. Empty for a normal state.
  FixedText<216> description;
};

struct ConnectionEnd {
  FixedText<8> role, ended_by;
  FixedText<16> last_state, cause;
  uint64_t service_id;
  int64_t duration_us;
  Gid local_address, peer_address;
  CommId peer_id;
  uint16_t src_port;
  uint16_t reject_code;  // The reason in a REJ, or the status in a SIDR_REP.
};

struct RecordedProcess {
  static constexpr uint32_t kNoUid = UINT32_MAX;

  uint32_t pid = 0;
  uint32_t uid = kNoUid;  // kNoUid if no process is involved.
  FixedText<16> command;  // As reported by the guest.
};

struct HistoryRecord {
  // The bits of `flags`.
  static constexpr uint8_t kInbound = 1, kInternal = 2, kHasGuestSide = 4, kHasWireSide = 8,
                           kHasGrh = 16, kHasResponseTime = 32, kHasQueueTime = 64,
                           kUnfiltered = 128;

  bool has_flag(uint8_t flag) const { return (flags & flag) != 0; }
  template <class T>
  T get_payload() const
    requires(sizeof(T) <= kMadSize)
  {
    return *reinterpret_cast<const T*>(payload.data());
  }
  template <class T>
  void set_payload(const T& value)
    requires(sizeof(T) <= kMadSize)
  {
    payload = {};
    std::memcpy(payload.data(), &value, sizeof value);
  }

  uint64_t sequence;
  int64_t time_us;  // Since the Unix epoch.
  Tid guest_tid, wire_tid;
  Gid local_gid, peer_gid;
  RecordedProcess process;
  uint32_t size, hidden_record_count;
  uint32_t delay_us;  // The response time or the time in the VF's queue, according to `flags`.
  CommId guest_id, wire_id;
  Pkey guest_pkey, wire_pkey;
  Lid local_lid, peer_lid;
  Vlan vlan;
  uint16_t reason;  // One of kReasonCodes.
  RecordKind kind;
  uint8_t verdict, sl, flags;
  uint32_t reserved;
  Octets<kMadSize> payload;  // A MAD with no secrets, or the structure for `kind`.
};
static_assert(sizeof(HistoryRecord) == 384);

struct alignas(64) HistoryBlock {
  static constexpr uint32_t kRecordCount = 8;

  uint64_t first_sequence;  // Zero while the block is unused, or its label is being written.
  uint64_t earlier_count;   // The number of records that the stream had before this block.
  StreamLabel label;
  alignas(64) std::array<HistoryRecord, kRecordCount> records;
};
static_assert(sizeof(HistoryBlock) == 3264);

struct alignas(64) HistoryHeader {
  FixedText<16> magic{"madtun history"};
  uint32_t version = kHistoryVersion;
  uint32_t block_size = sizeof(HistoryBlock);

  bool operator==(const HistoryHeader&) const = default;
};

constexpr size_t count_history_blocks(size_t file_size) {
  return (std::max(file_size, sizeof(HistoryHeader)) - sizeof(HistoryHeader)) /
         sizeof(HistoryBlock);
}

// A reader's copy of a record. The service sends these to `madtun trace`.
struct HistoryEntry {
  StreamLabel label;
  HistoryRecord record;
};

}  // namespace madtun
