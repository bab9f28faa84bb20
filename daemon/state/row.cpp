#include "daemon/state/row.hpp"

#include <algorithm>
#include <cstring>

namespace madtun {
namespace {

using Alias = PersistentState::Alias;

// These structures and kKinds define the stored format, which every later release must read.
struct AliasBytes {
  Guid guid;
  Alias::Origin origin;
  uint8_t slot;
};
static_assert(sizeof(AliasBytes) == 10);

struct PortBytes {
  Guid node_guid;
  uint8_t number;
};
static_assert(sizeof(PortBytes) == 9);

enum Kind : uint8_t { kAlias, kRequest, kConnection, kShortConnection, kPort };
constexpr struct {
  std::string_view name;
  size_t size;
} kKinds[] = {{"alias", sizeof(AliasBytes)},
              {"request", sizeof(PersistentState::Request::mad)},
              {"connection", sizeof(PersistentState::Connection::bytes)},
              {"connection", PersistentState::Connection::kSizeWithoutAddresses},
              {"port", sizeof(PortBytes)}};

template <class T>
std::string_view view_bytes(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

// If `bytes` is shorter than T, the remainder is zero.
template <class T>
T read_as(std::string_view bytes) {
  T value{};
  std::memcpy(static_cast<void*>(&value), bytes.data(), std::min(bytes.size(), sizeof value));
  return value;
}

}  // namespace

Row::Row(size_t kind, std::string_view vf, std::string_view bytes) {
  packed_.reserve(1 + bytes.size() + vf.size());
  packed_.append(1, static_cast<char>(kind)).append(bytes).append(vf);
}

Row::Row(const StoredRecord& record) {
  if (const auto* alias = std::get_if<Alias>(&record)) {
    *this = Row(kAlias, alias->vf, view_bytes(AliasBytes{alias->guid, alias->origin, alias->slot}));
  } else if (const auto* request = std::get_if<PersistentState::Request>(&record)) {
    *this = Row(kRequest, request->vf, view_bytes(request->mad));
  } else {
    const auto& connection = std::get<PersistentState::Connection>(record);
    *this = Row(kConnection, connection.vf, view_bytes(connection.bytes));
  }
}

Row::Row(const PortIdentity& port)
    : Row(kPort, port.pci_address + " " + port.name.device,
          view_bytes(PortBytes{port.node_guid, static_cast<uint8_t>(port.name.number)})) {}

std::optional<Row> Row::from_columns(std::string_view kind, std::string_view vf,
                                     std::string_view bytes) {
  for (size_t index = 0; index < std::size(kKinds); ++index) {
    if (kKinds[index].name != kind || kKinds[index].size != bytes.size()) continue;
    if (index == kAlias && read_as<AliasBytes>(bytes).origin > Alias::Origin::generated) break;
    return Row(index, vf, bytes);
  }
  return std::nullopt;
}

std::string_view Row::get_kind() const { return kKinds[static_cast<Kind>(packed_[0])].name; }

std::string_view Row::get_bytes() const {
  return {&packed_[1], kKinds[static_cast<Kind>(packed_[0])].size};
}

std::string_view Row::get_vf() const {
  return std::string_view(packed_).substr(1 + get_bytes().size());
}

// A wire ID is shorter than any packed row, so keys of different kinds are never equal.
std::string_view Row::get_key() const {
  if (packed_[0] != kConnection && packed_[0] != kShortConnection) return packed_;
  return {&packed_[1 + PersistentState::Connection::kWireIdOffset], sizeof(uint32_t)};
}

bool Row::is_identity() const { return packed_[0] == kAlias || packed_[0] == kPort; }

void Row::add_to(PersistentState& state) const {
  const std::string name(get_vf());
  if (packed_[0] == kAlias) {
    const auto [guid, origin, slot] = read_as<AliasBytes>(get_bytes());
    state.aliases.push_back({name, guid, origin, slot});
  } else if (packed_[0] == kRequest) {
    state.requests.push_back({name, read_as<decltype(PersistentState::Request::mad)>(get_bytes())});
  } else if (packed_[0] == kPort) {
    const auto [node_guid, number] = read_as<PortBytes>(get_bytes());
    const size_t separator_index = name.find(' ');
    state.port = {
        {name.substr(separator_index + 1), number}, node_guid, name.substr(0, separator_index)};
  } else {
    state.connections.push_back(
        {name, read_as<decltype(PersistentState::Connection::bytes)>(get_bytes())});
  }
}

std::vector<Row> make_rows(const PersistentState& state) {
  std::vector<Row> rows;
  for (const auto& alias : state.aliases) rows.emplace_back(alias);
  for (const auto& request : state.requests) rows.emplace_back(request);
  for (const auto& connection : state.connections) rows.emplace_back(connection);
  if (state.port) rows.emplace_back(*state.port);
  return rows;
}

}  // namespace madtun
