// A stored record in its database representation: kind, VF name and bytes.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "demux/persistent_state.hpp"

namespace madtun {

// The key is the name that the port had when it was first opened, such as "mlx5_0/1".
using State = std::map<std::string, PersistentState>;

inline constexpr const char* kTruncatedOrCorrupt = "the file is truncated or corrupt";

class Row {
 public:
  explicit Row(const StoredRecord& record);
  // The VF column holds the PCI address, a space and the device name.
  explicit Row(const PortIdentity& port);
  // Returns nullopt if the columns are not a valid record.
  static std::optional<Row> from_columns(std::string_view kind, std::string_view vf,
                                         std::string_view bytes);

  std::string_view get_kind() const;
  std::string_view get_vf() const;
  std::string_view get_bytes() const;
  // Two rows of a port that have the same key are versions of one record.
  std::string_view get_key() const;
  // True for the rows that determine a VF's GUID: aliases, and the identity of their port.
  bool is_identity() const;
  void add_to(PersistentState& state) const;

  bool operator==(const Row&) const = default;

 private:
  Row(size_t kind, std::string_view vf, std::string_view bytes);

  // The index of the kind, the bytes and the VF name. A single string minimises memory per record.
  std::string packed_;
};

std::vector<Row> make_rows(const PersistentState& state);

}  // namespace madtun
